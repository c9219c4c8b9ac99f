// Limits how often something happens, such as a line in the log.
#pragma once

#include <cstdint>

#include "os/clock.h"

namespace farblock::os {

/// Admits `burst` events in each period. A period starts with the first event after the end of the
/// one before. Reads no clock, so it can be simulated. Thread: one at a time.
class RateLimiter {
 public:
  RateLimiter(std::uint64_t burst, Duration period) : burst_(burst), period_(period) {}

  /// Counts an event, and returns whether it is within the limit.
  bool admit(TimePoint now) {
    if (now >= period_end_) {
      period_end_ = after(now, period_);
      events_ = 0;
    }
    return ++events_ <= burst_;
  }

  /// Whether the period of the latest event admits no more.
  [[nodiscard]] bool exhausted() const { return events_ >= burst_; }

 private:
  std::uint64_t burst_;
  Duration period_;
  TimePoint period_end_;
  std::uint64_t events_ = 0;
};

}  // namespace farblock::os
