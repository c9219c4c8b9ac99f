// Following a writer that is just leaving.
#pragma once

#include <chrono>
#include <thread>

#include "farblock/result.h"

namespace farblock::initiator {

/// Calls `claim`, which gives a Result, and again for a little over a second while that is kBusy.
/// A bridge flushes before it lets go, so its claim outlasts the client that it was taken for.
template <typename Claim>
auto await_handover(const Claim& claim) {
  constexpr std::chrono::milliseconds kShortestWait{10};
  constexpr std::chrono::milliseconds kLongestWait{640};
  for (auto pause = kShortestWait;; pause *= 2) {
    auto claimed = claim();
    if (claimed || claimed.error().code != Errc::kBusy || pause > kLongestWait) return claimed;
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace farblock::initiator
