// Finds out whether another task wants a thread's core for whole time slices.
#pragma once

#include <algorithm>

#include "os/clock.h"

namespace farblock::os {

/// On a contended core a thread must not yield. It would get the core back only when the other
/// task's time slice ends, whereas a sleeper is woken at once.
///
/// The core counts as contended once the thread's long pauses, less a quarter of the time between
/// them, add up to kMinLoss. That lasts for a moment at first, and for longer each time that it
/// recurs, because finding out again costs a time slice. Reads no clock and makes no system call.
class ContentionDetector {
 public:
  /// The shortest pause that is worth reporting. A peer answers a batch in less, and the
  /// scheduler's time slice is longer.
  static constexpr Duration kMinPause = std::chrono::microseconds(500);

  /// Other tasks have had the core for `pause`, which ended `now`.
  void on_preempted(TimePoint now, Duration pause) {
    if (is_contended(now - pause)) return;
    pause = std::min(pause, now - last_pause_);  // Several threads may report the same one.
    const Duration undisturbed = now - pause - last_pause_;
    lost_ = std::max(lost_ - undisturbed / kTolerance, Duration::zero()) + pause;
    last_pause_ = now;
    if (lost_ < kMinLoss) return;
    const bool recurs = now - until_ < kRecursWithin * lost_;
    period_ = std::clamp(recurs ? kGrowth * period_ : Duration::zero(), kMinPeriod, kMaxPeriod);
    until_ = now + period_;
    lost_ = {};
  }

  [[nodiscard]] bool is_contended(TimePoint now) const { return now < until_; }

 private:
  static constexpr int kTolerance = 4;
  static constexpr int kRecursWithin = 10;  // Times the loss.
  static constexpr Duration kMinLoss = std::chrono::milliseconds(2);
  static constexpr Duration kMinPeriod = std::chrono::milliseconds(2);
  static constexpr Duration kMaxPeriod = std::chrono::seconds(1);
  static constexpr int kGrowth = 8;

  Duration lost_{};  // The pauses so far, less a share of the time between them.
  TimePoint last_pause_;
  Duration period_{};
  TimePoint until_;
};

}  // namespace farblock::os
