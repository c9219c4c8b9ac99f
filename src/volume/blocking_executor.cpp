#include "volume/blocking_executor.h"

#include <condition_variable>
#include <mutex>

#include "os/clock.h"
#include "os/error.h"
#include "os/intrusive_list.h"
#include "os/thread/thread.h"

namespace farblock::volume {

class BlockingExecutor::Pool {
 public:
  ~Pool() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    work_.notify_all();
    finished_.wait(lock, [this] { return idle_ == 0; });
  }

  void add(BlockingExecutor& executor, Request& request) {
    std::unique_lock lock(mutex_);
    executor.waiting_.push(request);
    const bool scheduled = schedule(executor);
    lock.unlock();
    if (scheduled) work_.notify_one();
  }

  void wait_for(const BlockingExecutor& executor) {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return executor.running_ == 0; });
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
  static constexpr Duration kLinger = std::chrono::seconds(2);

  bool schedule(BlockingExecutor& executor) {
    if (executor.runnable_ || executor.waiting_.empty() ||
        executor.running_ == executor.max_threads_)
      return false;
    executor.runnable_ = true;
    runnable_.push(executor);
    return true;
  }

  // Returns false if this thread is to end.
  bool await_work(std::unique_lock<std::mutex>& lock) {
    const auto woken = [this] { return closing_ || !runnable_.empty(); };
    if (!work_.wait_for(lock, kLinger, woken) && idle_ == 1) work_.wait(lock, woken);
    return !runnable_.empty();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (await_work(lock)) {
      BlockingExecutor& executor = runnable_.pop();
      executor.runnable_ = false;
      RequestList taken;
      if (executor.max_threads_ == kBatched) {
        std::swap(taken, executor.waiting_);
      } else {
        taken.push(executor.waiting_.pop());
      }
      ++executor.running_;
      schedule(executor);
      const bool more = !runnable_.empty();
      const bool needs_spare = idle_ == 1;
      if (!needs_spare) --idle_;
      lock.unlock();
      // Without a spare thread the next request only waits longer.
      if (needs_spare) static_cast<void>(add_thread());
      if (more) work_.notify_one();
      executor.job_(taken);
      lock.lock();
      ++idle_;
      if (--executor.running_ == 0) finished_.notify_all();
      schedule(executor);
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

void BlockingExecutor::wait_until_idle() { pool_->wait_for(*this); }

void BlockingExecutor::add(Request& request) { pool_->add(*this, request); }

}  // namespace farblock::volume
