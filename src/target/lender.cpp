// Looking for queues that have waited too long. The timer runs only while there may be work.
#include "target/lender.h"

#include "os/error.h"
#include "target/native/io_queue.h"

namespace farblock::target {
namespace {

constexpr Duration kLookEvery = std::chrono::milliseconds(50);
constexpr unsigned kLooksUntilUnused = 20;

}  // namespace

Result<> Lender::start(os::Loop& loop) {
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  return loop.watch(*this, timer_.emplace(std::move(*timer)).fd());
}

void Lender::set_timer() {
  due_ = os::now() + kLookEvery;
  timer_->start_once(kLookEvery);
}

void Lender::lend(QueueLink& queue) {
  Result<std::unique_ptr<Pool>> reserve =
      debtors_.size() < kMaxReserves
          ? Pool::create(Staging::create_private(), domains_)
          : fail(Errc::kNoResources, "all {} reserves are in use", kMaxReserves);
  if (reserve) {
    debtors_.push_back(queue.share());
    return queue.take_loan(std::move(*reserve));
  }
  if (std::exchange(complained_, true)) return;
  log(log_, LogLevel::kWarning, "requests wait for staging memory that slow sessions hold: {}",
      reserve.error().message);
}

bool Lender::poll() {
  if (!due_ || os::now() < *due_) return false;
  std::erase_if(debtors_, [](const auto& share) {
    return share.use_count() == 1 || share->end_loan_after(kLooksUntilUnused);
  });
  bool waiting = false;
  for (QueueLink* queue : busy_) {
    waiting |= queue->is_starved();
    if (queue->is_kept_waiting()) lend(*queue);
  }
  if (common_.can_shrink()) common_.staging.trim_after(kLooksUntilUnused);
  if (waiting || !debtors_.empty() || common_.can_shrink()) {
    set_timer();
  } else {
    timer_->stop();
    due_.reset();
    complained_ = false;
  }
  return false;
}

}  // namespace farblock::target
