// Checks the volumes that have requests in flight for stalls, on a thread that does no I/O.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "export/stall/volume_watch.h"
#include "os/thread/loop.h"

namespace farblock::exports {

/// Its timer runs only while there are requests. Thread: the loop's, unless a call says otherwise.
class StallTimer final : private os::Poller {
 public:
  static constexpr Duration kTick = std::chrono::milliseconds(250);

  StallTimer(os::TimerFd timer, LogCallback sink);
  Result<> start(os::Loop& loop) { return loop.watch(*this, timer_.fd()); }

  /// Checks the volume until it is idle again. Thread: any.
  void add(const std::shared_ptr<VolumeWatch>& volume);

 private:
  bool poll() override;
  void start_timer();

  const os::TimerFd timer_;
  const LogCallback log_;
  std::atomic<TimePoint> due_{TimePoint::max()};
  bool skipped_ = false;
  std::vector<std::shared_ptr<VolumeWatch>> checked_;  // Sorted, so that each is in it once.
  std::mutex mutex_;                                   // For `added_`, and to start the timer.
  std::vector<std::shared_ptr<VolumeWatch>> added_;
};

}  // namespace farblock::exports
