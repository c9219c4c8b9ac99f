// Decides whether a queue's large direct I/O uses the client's memory or a staging buffer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "os/clock.h"

namespace farblock::exports {

/// Borrowing the client's memory saves a copy. But that memory may lie in scattered pages, whereas
/// staging memory is contiguous, and some disks take longer over each piece than a copy would.
/// Neither fact can be looked up, so the policy now and then measures both ways, and borrows unless
/// staging is clearly faster. Reads no clock and makes no system call, so it can be simulated.
class BorrowPolicy {
 public:
  /// Only larger requests follow the policy. One page is one piece in any memory.
  static constexpr std::uint64_t kAlwaysBorrowedBytes = 4096;

  /// A request starts. Returns whether it is to borrow.
  bool begin(TimePoint now) {
    if (in_flight_++ == 0) counted_until_ = now;
    const bool tries_other = window_ == kSettlesOther || window_ == kMeasuresOther;
    return borrows_ != tries_other;
  }

  /// Call this once for each begin().
  void end(std::uint64_t size_bytes, TimePoint now) {
    --in_flight_;
    busy_ += now - std::exchange(counted_until_, now);
    moved_bytes_ += size_bytes;
    if (--requests_left_ <= 0 && busy_ >= kMinWindow) end_window();
  }

 private:
  // Time counts only while a request is in flight, and is divided into windows. The first four of
  // a cycle are the trial. Before each measurement, one lets the other way's requests drain.
  static constexpr Duration kMinWindow = std::chrono::milliseconds(5);
  static constexpr std::int64_t kMinRequestsPerWindow = 16;
  static constexpr unsigned kMeasuresUsual = 1;
  static constexpr unsigned kSettlesOther = 2;
  static constexpr unsigned kMeasuresOther = 3;
  static constexpr unsigned kWindowsPerCycle = 512;
  // Staging must be this much faster, to be worth its processor time.
  static constexpr double kStagingMustGain = 1.25;

  void end_window() {
    const double rate = static_cast<double>(std::exchange(moved_bytes_, 0)) /
                        static_cast<double>(std::exchange(busy_, {}).count());
    if (window_ == kMeasuresUsual) usual_rate_ = rate;
    const bool borrowed = borrows_;
    if (window_ == kMeasuresOther) {
      const double staging_gains = borrows_ ? rate / usual_rate_ : usual_rate_ / rate;
      borrows_ = staging_gains < kStagingMustGain;
    }
    // One stall can decide a trial, so a change must stand a second one at once.
    window_ = borrows_ != borrowed ? 0 : (window_ + 1) % kWindowsPerCycle;
    // Requests end in batches, so a window must span more than one.
    requests_left_ = std::max(kMinRequestsPerWindow, 2 * in_flight_);
  }

  bool borrows_ = true;  // The usual way, outside a trial.
  double usual_rate_ = 0;
  std::int64_t in_flight_ = 0;
  TimePoint counted_until_;

  // Of the present window.
  unsigned window_ = 0;
  std::int64_t requests_left_ = kMinRequestsPerWindow;
  std::uint64_t moved_bytes_ = 0;
  Duration busy_{};
};

}  // namespace farblock::exports
