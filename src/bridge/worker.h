// A thread that carries I/O for any number of disks.
#pragma once

#include <memory>
#include <optional>

#include "farblock/fabric.h"
#include "os/signaller.h"
#include "os/thread/loop.h"

namespace farblock::bridge {

struct Worker {
  /// Runs `function` on the worker's thread, waits for it, and returns its result.
  template <typename F>
  [[nodiscard]] auto call(const F& function) const {
    std::optional<decltype(function())> result;
    thread->call([&] { result.emplace(function()); });
    return std::move(*result);
  }
  [[nodiscard]] os::PollCounts poll_counts() const {
    return call([this] { return thread->loop().counts(); });
  }

  std::size_t number;
  std::unique_ptr<os::Signaller> signaller;
  std::unique_ptr<os::LoopThread> thread;
  // The totals of the queues that have closed. Thread: the worker's.
  std::uint64_t operations = 0;
  fabric::Counters counters;
};

}  // namespace farblock::bridge
