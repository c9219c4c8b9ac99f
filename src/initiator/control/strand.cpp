#include "initiator/control/strand.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::initiator {
namespace {

thread_local const Strand* current_strand = nullptr;

}  // namespace

void Strand::start(Step step) {
  const std::lock_guard lock(pool_->mutex_);
  step_ = std::move(step);
  state_ = State::kAsleep;
  pool_->wake(*this);
}

void Strand::post(os::Task task) {
  const std::lock_guard lock(pool_->mutex_);
  if (state_ == State::kEnded) return;
  if (task) tasks_.push_back(std::move(task));
  pool_->wake(*this);
}

void Strand::join() {
  std::vector<os::Task> dropped;  // Destroyed after the unlock.
  std::unique_lock lock(pool_->mutex_);
  pool_->strand_ended_.wait(lock,
                            [this] { return state_ == State::kNew || state_ == State::kEnded; });
  dropped.swap(tasks_);
}

bool Strand::is_current() const { return current_strand == this; }

Result<std::shared_ptr<StrandPool>> StrandPool::start() {
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto pool = std::make_shared<StrandPool>(std::move(*timer));
  const std::lock_guard lock(pool->mutex_);
  FARBLOCK_TRY(pool->add_thread());
  return pool;
}

void StrandPool::stop() {
  Threads joined;  // After the unlock.
  const std::lock_guard lock(mutex_);
  FARBLOCK_ASSERT(ready_.empty() && asleep_.empty());
  stopping_ = true;
  has_work_.notify_all();
  joined.splice(joined.end(), threads_);
  joined.splice(joined.end(), ended_threads_);
  timer_.reset();
}

Result<> StrandPool::add_thread() {
  const auto self = threads_.emplace(threads_.end());
  Result<> started = assign(*self, os::start_thread("fb-strands", [this, self] { serve(self); }));
  if (started) {
    ++idle_threads_;
  } else {
    threads_.erase(self);
  }
  return started;
}

void StrandPool::serve(Threads::iterator self) {
  Threads joined;  // After the unlock.
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (!ready_.empty()) {
      Strand& strand = *ready_.front();
      ready_.pop_front();
      run_turn(strand, lock);
    } else if (idle_threads_ == 1) {
      has_work_.wait(lock);
    } else {
      --idle_threads_;
      joined.swap(ended_threads_);
      return ended_threads_.splice(ended_threads_.end(), threads_, self);
    }
  }
}

void StrandPool::run_turn(Strand& strand, std::unique_lock<std::mutex>& lock) {
  --idle_threads_;
  strand.state_ = Strand::State::kRunning;
  std::vector<os::Task> tasks = std::exchange(strand.tasks_, {});
  lock.unlock();

  current_strand = &strand;
  for (const os::Task& task : tasks) task();
  tasks.clear();
  const std::optional<TimePoint> deadline = strand.step_(os::now());
  current_strand = nullptr;

  lock.lock();
  ++idle_threads_;
  if (!deadline) {
    strand.state_ = Strand::State::kEnded;
    return strand_ended_.notify_all();
  }
  if (std::exchange(strand.state_, Strand::State::kAsleep) == Strand::State::kWokenWhileRunning) {
    return wake(strand);
  }
  strand.time_ = *deadline;
  asleep_.emplace(*deadline, &strand);
  bring_timer_forward();
}

void StrandPool::wake(Strand& strand) {
  if (strand.state_ == Strand::State::kRunning) strand.state_ = Strand::State::kWokenWhileRunning;
  if (strand.state_ != Strand::State::kAsleep) return;
  asleep_.erase({strand.time_, &strand});
  strand.state_ = Strand::State::kReady;
  strand.time_ = os::now();
  ready_.push_back(&strand);
  has_work_.notify_one();
  bring_timer_forward();
}

TimePoint StrandPool::time_to_grow() const {
  if (ready_.size() <= idle_threads_) return TimePoint::max();
  return std::max(ready_.front()->time_, last_growth_) + kMaxWaitForThread;
}

TimePoint StrandPool::next_timer() const {
  return std::min(time_to_grow(), asleep_.empty() ? TimePoint::max() : asleep_.begin()->first);
}

// It is never put back here: firing early once is cheaper than a system call for each turn.
void StrandPool::bring_timer_forward() {
  const TimePoint next = next_timer();
  if (next >= timer_set_for_.load()) return;
  timer_set_for_ = next;
  timer_->start_once(next - os::now());
}

void StrandPool::on_timer() {
  const std::lock_guard lock(mutex_);
  const TimePoint now = os::now();
  while (!asleep_.empty() && asleep_.begin()->first <= now) wake(*asleep_.begin()->second);
  if (now >= time_to_grow()) {
    last_growth_ = now;
    // An idle thread lacks only a processor. If a start fails, the next timer tries again.
    std::size_t wanted = idle_threads_ == 0 ? std::min(ready_.size(), threads_.size()) : 0;
    while (wanted != 0 && add_thread()) --wanted;
  }
  timer_->stop();
  timer_set_for_ = TimePoint::max();
  bring_timer_forward();
}

}  // namespace farblock::initiator
