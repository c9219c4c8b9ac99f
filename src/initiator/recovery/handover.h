// Waits briefly for the claim of a writer that is just leaving.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>

#include "farblock/result.h"
#include "os/clock.h"

namespace farblock::initiator {

/// A bridge flushes before it releases the claim, so the claim outlasts its client by a moment.
inline constexpr Duration kHandoverWithin = std::chrono::milliseconds(1300);

/// Calls `claim`, which returns a Result, and retries for kHandoverWithin while that is kBusy.
template <typename Claim>
auto await_handover(const Claim& claim) {
  std::optional<TimePoint> deadline;
  for (Duration pause = std::chrono::milliseconds(10);; pause *= 2) {
    auto claimed = claim();
    const TimePoint now = os::now();
    if (!deadline) deadline = now + kHandoverWithin;
    if (claimed || claimed.error().code != Errc::kBusy || now >= *deadline) return claimed;
    std::this_thread::sleep_for(std::min(pause, *deadline - now));
  }
}

}  // namespace farblock::initiator
