#include "export/limit/queue_limiter.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::exports {

Result<> LimitTimer::start(os::Loop& loop) {
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  return loop.watch(*this, timer_.emplace(std::move(*timer)).fd());
}

void LimitTimer::wake_at(TimePoint due) {
  if (due >= due_) return;
  FARBLOCK_ASSERT(timer_);
  due_ = due;
  timer_->start_once(due - os::now());
}

bool LimitTimer::poll() {
  if (due_ == TimePoint::max()) return false;
  const TimePoint now = os::now();
  if (now < due_) return false;
  TimePoint next = due_ = TimePoint::max();
  waiting_.for_each([&](QueueLimiter& queue) {
    if (queue.line_.due() <= now) queue.on_due(now);
    if (!queue.line_.empty()) next = std::min(next, queue.line_.due());
  });
  if (next == TimePoint::max() && timer_) timer_->stop();
  wake_at(next);
  return false;  // A request that was resumed has woken its worker.
}

bool QueueLimiter::passes(volume::Request& request) {
  if (request.operation == block::Op::kFlush) return true;
  const TimePoint now = os::now();
  if (limiter_.admits(line_, request, now)) return true;
  if (!entry_.linked()) told_at_ = now;
  timer_.waiting_.add(entry_);
  timer_.wake_at(line_.due());
  return false;
}

void QueueLimiter::on_due(TimePoint now) {
  constexpr Duration kTellEvery = std::chrono::milliseconds(150);
  resume(limiter_.release(line_, now));
  if (line_.empty()) return entry_.unlink();
  if (now - told_at_ < kTellEvery) return;
  told_at_ = now;
  callbacks_.still_waiting(line_.front());
}

void QueueLimiter::resume_all() {
  entry_.unlink();
  resume(limiter_.release_all(line_));
}

void QueueLimiter::drop_held() {
  entry_.unlink();
  if (!line_.empty()) limiter_.release_all(line_);
}

void QueueLimiter::resume(volume::RequestList released) const {
  while (volume::Request* request = released.try_pop()) callbacks_.resume(*request);
}

}  // namespace farblock::exports
