#include "volume/blocking_executor.h"

#include <condition_variable>
#include <ctime>

#include "os/clock.h"
#include "os/error.h"
#include "os/intrusive_list.h"
#include "os/thread/thread.h"
#include "os/thread/waiter.h"
#include "volume/io_channel.h"

namespace farblock::volume {

// A thread that has no work stays this long with its executor, and as long again in the pool.
constexpr std::chrono::seconds kThreadLingers{1};
// With fewer requests between two waits the queue is shallow, and one more polling thread would
// only take a core from the client or the worker.
constexpr std::size_t kMinRunToPoll = 4;

class BlockingExecutor::Pool {
 public:
  ~Pool() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    work_.notify_all();
    finished_.wait(lock, [this] { return idle_ == 0; });
  }

  void lend_thread(BlockingExecutor& executor) {
    std::unique_lock lock(mutex_);
    if (std::exchange(executor.runnable_, true)) return;
    runnable_.push(executor);
    lock.unlock();
    work_.notify_one();
  }

  void wait_for(const BlockingExecutor& executor) {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return executor.borrowed_threads_ == 0 && !executor.runnable_; });
  }

  // The thread is counted in `idle_` already.
  Result<> add_thread() {
    auto thread = os::start_thread("fb-volume", [this] { serve(); });
    if (!thread) {
      const std::lock_guard lock(mutex_);
      --idle_;
      return fail(thread.error());
    }
    thread->detach();
    return {};
  }

 private:
  // Returns false if this thread is to end.
  bool await_work(std::unique_lock<std::mutex>& lock) {
    const auto woken = [this] { return closing_ || !runnable_.empty(); };
    if (!work_.wait_for(lock, kThreadLingers, woken) && idle_ == 1) work_.wait(lock, woken);
    return !runnable_.empty();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (await_work(lock)) {
      BlockingExecutor& executor = runnable_.pop();
      executor.runnable_ = false;
      ++executor.borrowed_threads_;
      const bool more = !runnable_.empty();
      const bool needs_spare = idle_ == 1;
      if (!needs_spare) --idle_;
      lock.unlock();
      const bool has_spare = !needs_spare || add_thread();
      if (more) work_.notify_one();
      // Without a spare, the executors take turns on this thread.
      executor.serve(has_spare);
      lock.lock();
      ++idle_;
      if (--executor.borrowed_threads_ == 0) finished_.notify_all();
    }
    --idle_;
    finished_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable finished_;
  // The executors that could use another thread.
  os::IntrusiveFifo<BlockingExecutor, &BlockingExecutor::next_runnable_> runnable_;
  std::size_t idle_ = 1;  // Threads that wait or are being started.
  bool closing_ = false;
};

Result<std::shared_ptr<BlockingExecutor::Pool>> BlockingExecutor::shared_pool() {
  static std::mutex mutex;
  static std::weak_ptr<Pool> current;
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<Pool> pool = current.lock()) return pool;
  auto pool = std::make_shared<Pool>();
  FARBLOCK_TRY(pool->add_thread());
  current = pool;
  return pool;
}

BlockingExecutor::BlockingExecutor(std::shared_ptr<Pool> pool, std::size_t max_threads, Job job,
                                   Idle idle)
    : pool_(std::move(pool)), max_threads_(max_threads), job_(std::move(job)), idle_(idle) {
  sem_init(&wakeups_, 0, 0);
}

BlockingExecutor::~BlockingExecutor() {
  wait_until_idle();
  sem_destroy(&wakeups_);
}

void BlockingExecutor::wait_until_idle() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  for (unsigned left = sleepers_; left > 0; --left) sem_post(&wakeups_);
  lock.unlock();
  pool_->wait_for(*this);
}

void BlockingExecutor::push(Request& request) {
  Inbox& inbox = inboxes_.own();
  request.next = inbox.load(std::memory_order_relaxed);
  while (!inbox.compare_exchange_weak(request.next, &request)) continue;
}

void BlockingExecutor::add(Request& request) {
  push(request);
  wake();
}

void BlockingExecutor::add_to_batch(Request& request) {
  push(request);
  request.channel->wake_after_batch(*this);
}

// The lock keeps the request from completing, and so this executor from being destroyed, too soon.
void BlockingExecutor::post(Request& request) {
  const std::lock_guard lock(mutex_);
  waiting_.push(request);
  wake();
}

void BlockingExecutor::wake() {
  if (!wants_wakeup_.load() || !wants_wakeup_.exchange(false)) return;
  if (sleepers_ == 0) return pool_->lend_thread(*this);
  sem_post(&wakeups_);
}

void BlockingExecutor::serve(bool may_keep_thread) {
  std::unique_lock lock(mutex_);
  // At the limit, the next job that ends takes what is waiting.
  while (running_ < max_threads_) {
    if (has_work()) {
      run_job(lock);
      if (may_keep_thread) continue;
    } else if (may_keep_thread && await_work(lock)) {
      continue;
    }
    wants_wakeup_ = true;
    if (has_work()) wake();
    return;
  }
}

// Moves the inboxes' requests to `waiting_`.
bool BlockingExecutor::has_work() {
  inboxes_.for_each([this](Inbox& inbox) {
    if (inbox.load() == nullptr) return;
    RequestList in_order;
    for (Request* newest = inbox.exchange(nullptr); newest != nullptr;) {
      in_order.push_front(*std::exchange(newest, newest->next));
      ++taken_since_wait_;
    }
    while (Request* request = in_order.try_pop()) waiting_.push(*request);
  });
  return !waiting_.empty();
}

void BlockingExecutor::run_job(std::unique_lock<std::mutex>& lock) {
  RequestList taken;
  if (max_threads_ == kBatched) {
    std::swap(taken, waiting_);
  } else {
    taken.push(waiting_.pop());
  }
  const bool has_room = ++running_ < max_threads_;
  // Workers read this at each request, and a needless store would take it out of their caches.
  if (wants_wakeup_ != has_room) wants_wakeup_ = has_room;
  const bool needs_help = has_room && has_work();
  lock.unlock();
  if (needs_help) wake();
  job_(taken);
  lock.lock();
  --running_;
}

// Returns false if the thread is to go back to the pool.
bool BlockingExecutor::await_work(std::unique_lock<std::mutex>& lock) {
  const std::size_t taken = std::exchange(taken_since_wait_, 0);
  if (idle_ == Idle::kSleeps || taken < kMinRunToPoll) return sleep(lock);
  os::Waiter& waiter = os::Waiter::of_this_thread();
  waiter.count_requests(taken);
  waiter.begin(os::Awaited::kRequest);
  bool stays = false;
  while (!stays && waiter.keep_polling()) stays = has_work();
  stays = stays || sleep(lock);
  waiter.end();
  return stays;
}

// Returns as await_work() does.
bool BlockingExecutor::sleep(std::unique_lock<std::mutex>& lock) {
  if (closing_) return false;
  ++sleepers_;
  wants_wakeup_ = true;
  bool stays = true;
  if (!has_work()) {
    lock.unlock();
    timespec deadline{};
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += kThreadLingers.count();
    stays = sem_clockwait(&wakeups_, CLOCK_MONOTONIC, &deadline) == 0;
    lock.lock();
  }
  --sleepers_;
  return stays;
}

}  // namespace farblock::volume
