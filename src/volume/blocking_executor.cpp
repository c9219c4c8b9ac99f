// The threads behind volume/blocking_executor.h.
#include "volume/blocking_executor.h"

#include <condition_variable>
#include <mutex>

#include "os/clock.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::volume {

/// Lives while any crew does.
class Crew::Pool {
 public:
  static Result<std::shared_ptr<Pool>> get() {
    static std::mutex mutex;
    static std::weak_ptr<Pool> current;
    const std::lock_guard lock(mutex);
    std::shared_ptr<Pool> pool = current.lock();
    if (pool) return pool;
    pool = std::make_shared<Pool>();
    FARBLOCK_TRY(pool->add_thread());
    current = pool;
    return pool;
  }

  ~Pool() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    work_.notify_all();
    quiet_.wait(lock, [this] { return idle_ == 0; });
  }

  void add(Crew& crew, Request& request) {
    std::unique_lock lock(mutex_);
    crew.waiting_.push(request);
    const bool joined = line_up(crew);
    lock.unlock();
    if (joined) work_.notify_one();
  }

  void wait_for(const Crew& crew) {
    std::unique_lock lock(mutex_);
    quiet_.wait(lock, [&] { return crew.running_ == 0; });
  }

 private:
  static constexpr Duration kLinger = std::chrono::seconds(2);

  bool line_up(Crew& crew) {
    if (crew.in_line_ || crew.waiting_.empty() || crew.running_ == crew.most_threads_) return false;
    crew.in_line_ = true;
    crew.next_in_line_ = nullptr;
    (first_ == nullptr ? first_ : last_->next_in_line_) = &crew;
    last_ = &crew;
    return true;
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

  // False when this thread is to end.
  bool await_work(std::unique_lock<std::mutex>& lock) {
    const auto called = [this] { return closing_ || first_ != nullptr; };
    if (!work_.wait_for(lock, kLinger, called) && idle_ == 1) work_.wait(lock, called);
    return first_ != nullptr;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (await_work(lock)) {
      Crew& crew = *std::exchange(first_, first_->next_in_line_);
      crew.in_line_ = false;
      RequestList taken;
      if (crew.most_threads_ == 1) {
        std::swap(taken, crew.waiting_);
      } else {
        taken.push(crew.waiting_.pop());
      }
      ++crew.running_;
      line_up(crew);
      const bool more = first_ != nullptr;
      const bool needs_spare = idle_ == 1;
      if (!needs_spare) --idle_;
      lock.unlock();
      // Without a spare thread the next request only waits longer.
      if (needs_spare) static_cast<void>(add_thread());
      if (more) work_.notify_one();
      crew.job_(taken);
      lock.lock();
      ++idle_;
      if (--crew.running_ == 0) quiet_.notify_all();
      line_up(crew);
    }
    --idle_;
    quiet_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable quiet_;
  Crew* first_ = nullptr;  // The line of crews that could use a thread.
  Crew* last_ = nullptr;
  std::size_t idle_ = 1;  // Threads that wait or are being started.
  bool closing_ = false;
};

Result<std::unique_ptr<Crew>> Crew::in_parallel(Job job) {
  constexpr std::size_t kMaxThreads = 32;
  return start(kMaxThreads, std::move(job));
}

Result<std::unique_ptr<Crew>> Crew::in_batches(Job job) { return start(1, std::move(job)); }

Result<std::unique_ptr<Crew>> Crew::start(std::size_t most_threads, Job job) {
  auto pool = Pool::get();
  FARBLOCK_TRY(pool);
  return std::unique_ptr<Crew>(new Crew(std::move(*pool), most_threads, std::move(job)));
}

Crew::~Crew() { pool_->wait_for(*this); }

void Crew::add(Request& request) { pool_->add(*this, request); }

}  // namespace farblock::volume
