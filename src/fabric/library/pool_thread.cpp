#include "fabric/library/pool_thread.h"

#include <poll.h>

#include "fabric/core/internals.h"
#include "fabric/library/pool_connection.h"
#include "os/error.h"
#include "os/process/exiting.h"

namespace farblock::fabric::detail {
namespace {

// Nothing wakes a handler's sleep when another thread has done its work, so it looks this often.
constexpr Duration kLookAtOtherThreadEvery = std::chrono::microseconds(200);
constexpr Duration kLongestSleep = std::chrono::hours(1);

thread_local PoolThread* this_pool_thread = nullptr;

void destroy_pool_thread(PoolThread* unused) {
  if (unused->inherited()) return os::keep_for_ever(unused);
  if (PoolThread::current() == nullptr) return delete unused;
  // A pool thread cannot join itself, and must not join another, which may be waiting for it.
  if (os::thread_is_exiting() || !os::run_in_background([unused] { delete unused; })) {
    os::keep_for_ever(unused);
  }
}

}  // namespace

Result<std::shared_ptr<PoolThread>> PoolThread::start(const Domain& domain,
                                                      std::optional<unsigned> cpu) {
  auto worker = Worker::create(domain);
  FARBLOCK_TRY(worker);
  auto doorbell = os::EventFd::create();
  FARBLOCK_TRY(doorbell);
  const std::shared_ptr<PoolThread> thread(new PoolThread(std::move(*worker), std::move(*doorbell)),
                                           destroy_pool_thread);
  FARBLOCK_TRY(assign(thread->loop_thread_, os::LoopThread::start("fb-pool", {cpu})));
  thread->mailbox_ = thread->loop_thread_->loop().mailbox();
  Result<> watched;
  thread->call([&] {
    this_pool_thread = thread.get();
    watched = thread->loop_thread_->loop().watch(*thread, thread->worker_->fd());
    if (watched)
      watched = thread->loop_thread_->loop().watch_edges(*thread, thread->doorbell_.fd());
  });
  FARBLOCK_TRY(watched);
  return thread;
}

PoolThread::PoolThread(std::unique_ptr<Worker> worker, os::EventFd doorbell)
    : worker_(std::move(worker)), doorbell_(std::move(doorbell)) {}

PoolThread::~PoolThread() = default;

PoolThread* PoolThread::current() {
  PoolThread* const thread = this_pool_thread;
  return thread != nullptr && !thread->inherited() ? thread : nullptr;
}

PoolThread* PoolThread::of_handler() {
  PoolThread* const thread = current();
  return thread != nullptr && thread->in_handler_ ? thread : nullptr;
}

bool PoolThread::wait(std::unique_lock<std::mutex>& lock, std::condition_variable& changed,
                      const Condition& done, TimePoint deadline) {
  PoolThread* const thread = of_handler();
  if (thread == nullptr) return changed.wait_until(lock, deadline, done);
  if (done()) return true;
  lock.unlock();
  const auto done_and_locked = [&] {
    lock.lock();
    if (done()) return true;
    lock.unlock();
    return false;
  };
  if (thread->poll_until(done_and_locked, deadline - os::now(), false)) return true;
  lock.lock();
  return done();
}

void PoolThread::submit(Pending& call) {
  call.next_ = submitted_.load(std::memory_order_relaxed);
  while (!submitted_.compare_exchange_weak(call.next_, &call)) {
  }
  // With arm(): either it sees the call, or we see that it sleeps.
  if (asleep_.load() && asleep_.exchange(false)) doorbell_.signal();
}

void PoolThread::call(os::Task task) {
  const auto run = [&] {
    const bool was_in_handler = std::exchange(in_handler_, false);
    take_calls();
    task();
    in_handler_ = was_in_handler;
    loop_thread_->loop().wake(*this);
  };
  if (current() == this) return run();
  PoolThread* const caller = of_handler();
  if (caller == nullptr) return loop_thread_->call(run);
  std::atomic<bool> done{false};
  mailbox_->post([&] {
    run();
    done = true;
  });
  caller->poll_until([&] { return done.load(); }, Duration::max(), false);
}

std::optional<std::string> PoolThread::call_user(const std::function<void()>& body) const {
  std::optional<std::string> thrown;
  try {
    body();
  } catch (const std::exception& exception) {
    thrown = printable(exception.what());
  } catch (...) {
    if (!std::current_exception()) throw;  // The thread is being cancelled.
    thrown = "something that is no std::exception";
  }
  // The child would go on to serve its parent's connections.
  if (inherited()) os::misuse("a pool's handler", "returned in a child of fork()");
  return thrown;
}

bool PoolThread::take_calls() {
  if (submitted_.load(std::memory_order_relaxed) == nullptr) return false;
  Pending* oldest = nullptr;
  for (Pending* call = submitted_.exchange(nullptr); call != nullptr;) {
    Pending* older = std::exchange(call->next_, oldest);
    oldest = std::exchange(call, older);
  }
  while (oldest != nullptr) {
    Pending& call = *std::exchange(oldest, oldest->next_);
    CopiedSend* const copy = call.arguments_.copy;
    const auto kept = copy != nullptr ? std::move(copy->connection) : nullptr;
    call.connection_.start(call);
  }
  return true;
}

bool PoolThread::poll_worker() {
  if (std::exchange(armed_, false)) asleep_ = false;
  const bool took = take_calls();
  const bool worked = worker_->poll();
  // Silent operations give their slots back with no completion.
  if (worked) backlogged_.drain([](PoolConnection& connection) { connection.retry(); });
  return worked || took;
}

bool PoolThread::run_handlers() {
  if (deferred_.empty() && due_.empty()) return false;
  in_handler_ = true;
  for (const os::Task& task : std::exchange(deferred_, {})) task();
  due_.drain([](PoolInbox& inbox) { inbox.deliver(); });
  in_handler_ = false;
  return true;
}

bool PoolThread::poll() {
  const bool worked = poll_worker();
  return run_handlers() || worked;
}

bool PoolThread::arm_worker() {
  armed_ = true;
  asleep_ = true;
  return submitted_.load() == nullptr && worker_->arm();
}

bool PoolThread::arm() { return deferred_.empty() && due_.empty() && arm_worker(); }

bool PoolThread::awaits_answer() const { return Internals::state(*worker_)->awaits_answer(); }

bool PoolThread::poll_until(const Condition& done, Duration timeout, bool ends_here) {
  const auto step = [&] {
    in_handler_ = false;
    mailbox_->run();
    poll_worker();
    in_handler_ = true;
    return done();
  };
  if (step()) return true;
  const Duration longest = ends_here ? kLongestSleep : kLookAtOtherThreadEvery;
  return timeout > Duration::zero() &&
         os::Waiter::of_this_thread().wait(os::Awaited::kAnswer, timeout, step, [&](Duration left) {
           sleep_in_handler(std::min(left, longest));
         });
}

void PoolThread::sleep_in_handler(Duration limit) {
  doorbell_.clear();  // The loop watches only its edges, and leaves it readable.
  if (!arm_worker()) return;
  std::array<pollfd, 3> watched{
      {{worker_->fd(), POLLIN}, {doorbell_.fd(), POLLIN}, {mailbox_->fd(), POLLIN}}};
  const timespec span{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  ppoll(watched.data(), watched.size(), &span, nullptr);
}

}  // namespace farblock::fabric::detail
