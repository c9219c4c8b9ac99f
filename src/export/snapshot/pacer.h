// Makes a snapshot's background work leave time to the volume's writers.
#pragma once

#include <algorithm>
#include <thread>

#include "export/exported_volume.h"
#include "os/clock.h"

namespace farblock::exports::snapshots {

/// While the volume is being written, it follows each stretch of work with a pause in proportion.
/// So the work slows down by a known factor, and always ends. Thread: one.
class Pacer {
 public:
  Pacer(const ExportedVolume& source, double pause_per_work, Duration longest_pause)
      : source_(source), pause_per_work_(pause_per_work), longest_pause_(longest_pause) {}

  /// Call it between two steps of the work. `helper_time` is the processor time that another thread
  /// has spent on the same snapshot so far, which counts as work too.
  void pause_if_due(Duration helper_time = {}) {
    const TimePoint now = os::now();
    if (now - work_began_ < kStretch) return;
    const std::uint64_t changes = source_.counts().changes_begun;
    if (std::exchange(changes_, changes) != changes) written_at_ = now;
    const Duration work = now - work_began_ + helper_time - helper_time_;
    helper_time_ = helper_time;
    if (now < written_at_ + kWriterLingers) {
      const auto pause = std::chrono::duration_cast<Duration>(work * pause_per_work_);
      std::this_thread::sleep_for(std::min(pause, longest_pause_));
    }
    work_began_ = os::now();
  }

 private:
  static constexpr Duration kStretch = std::chrono::milliseconds(1);
  // A writer that our own I/O delays must not pass for one that has stopped.
  static constexpr Duration kWriterLingers = std::chrono::milliseconds(30);

  const ExportedVolume& source_;
  const double pause_per_work_;
  const Duration longest_pause_;
  std::uint64_t changes_ = source_.counts().changes_begun;
  Duration helper_time_{};
  TimePoint work_began_ = os::now();
  TimePoint written_at_ = TimePoint::min();
};

/// For copying data, which competes with the writers for the cores and the disk.
inline Pacer pacer_for_copying(const ExportedVolume& source) {
  return {source, 3, std::chrono::milliseconds(200)};
}

}  // namespace farblock::exports::snapshots
