// What another thread can see of a request, even while its worker is blocked.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "os/clock.h"
#include "volume/volume.h"

namespace farblock::exports {

/// The worker only says that something is going on. The first observer to see that notes the time,
/// so that the worker need not read the clock.
class Stopwatch {
 public:
  // Thread: the worker's.
  void start() { since_.store(kUnseen, std::memory_order_release); }
  void stop() { since_.store(kStopped, std::memory_order_relaxed); }

  /// The time since it was first seen running, or nothing if it is stopped. Thread: any.
  std::optional<Duration> observe(TimePoint now) const {
    Duration::rep since = since_.load(std::memory_order_acquire);
    const Duration::rep time = now.time_since_epoch().count();
    if (since == kUnseen && since_.compare_exchange_strong(since, time)) return Duration::zero();
    if (since == kStopped) return std::nullopt;
    return Duration(since == kUnseen || since > time ? 0 : time - since);
  }

 private:
  static constexpr Duration::rep kStopped = 0;
  static constexpr Duration::rep kUnseen = -1;

  mutable std::atomic<Duration::rep> since_{kStopped};
};

/// Thread: the worker writes it, and any reads it.
struct RequestTrace {
  enum class Place : std::uint8_t { kStorage, kWriteGate };

  void enter(Place where, const volume::Request& request) {
    place.store(where, std::memory_order_relaxed);
    operation.store(request.operation, std::memory_order_relaxed);
    offset_bytes.store(request.offset_bytes, std::memory_order_relaxed);
    length_bytes.store(request.length_bytes, std::memory_order_relaxed);
    in_place.start();
  }

  Stopwatch in_flight;  ///< From its arrival until its answer.
  Stopwatch in_place;   ///< While it runs, the rest describes the request.
  std::atomic<std::uint64_t> offset_bytes{0};
  std::atomic<std::uint64_t> length_bytes{0};
  std::atomic<block::Op> operation{};
  std::atomic<Place> place{};
};

}  // namespace farblock::exports
