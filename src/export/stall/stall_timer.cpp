#include "export/stall/stall_timer.h"

#include <algorithm>

namespace farblock::exports {

StallTimer::StallTimer(os::TimerFd timer, LogCallback sink)
    : timer_(std::move(timer)), log_(std::move(sink)) {
  constexpr std::size_t kUsualVolumes = 64;  // So that a worker need not allocate.
  added_.reserve(kUsualVolumes);
  checked_.reserve(kUsualVolumes);
}

void StallTimer::add(const std::shared_ptr<VolumeWatch>& volume) {
  if (volume->is_checked.exchange(true)) return;
  const std::lock_guard lock(mutex_);
  added_.push_back(volume);
  if (due_.load() == TimePoint::max()) start_timer();
}

void StallTimer::start_timer() {
  due_ = os::now() + kTick;
  timer_.start_once(kTick);
}

bool StallTimer::poll() {
  const TimePoint now = os::now();
  if (now < due_.load()) return false;
  // If the whole process was stopped, the workers get one tick to collect what has ended.
  skipped_ = !skipped_ && now - due_.load() > VolumeWatch::kStallAfter / 2;
  std::unique_lock lock(mutex_);
  checked_.insert(checked_.end(), added_.begin(), added_.end());
  added_.clear();
  lock.unlock();
  std::ranges::sort(checked_);
  checked_.erase(std::unique(checked_.begin(), checked_.end()), checked_.end());
  std::erase_if(checked_, [&](const std::shared_ptr<VolumeWatch>& volume) {
    if (skipped_ || volume->check(now, log_)) return false;
    // A request may have arrived just now, and still have seen the flag. So one more check follows.
    return !volume->is_checked.exchange(false);
  });
  lock.lock();
  if (checked_.empty() && added_.empty()) {
    due_ = TimePoint::max();
    timer_.stop();
  } else {
    start_timer();
  }
  return false;
}

}  // namespace farblock::exports
