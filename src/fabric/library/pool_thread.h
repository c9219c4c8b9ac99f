// A pool's worker with its thread.
//
// The thread does two things in turn: it polls the worker, and it runs the user's handlers. No
// handler runs inside the worker's poll, so one that has to wait can poll the worker meanwhile.
#pragma once

#include <condition_variable>
#include <mutex>

#include "farblock/fabric_pool.h"
#include "os/intrusive_list.h"
#include "os/process/fork.h"
#include "os/thread/loop.h"

namespace farblock::fabric::detail {

/// Thread: any, unless a call says otherwise.
class PoolThread final : private os::Poller, public std::enable_shared_from_this<PoolThread> {
 public:
  using Condition = std::function<bool()>;

  static Result<std::shared_ptr<PoolThread>> start(const Domain& domain,
                                                   std::optional<unsigned> cpu);
  PoolThread(std::unique_ptr<Worker> worker, os::EventFd doorbell);
  ~PoolThread() override;

  /// The pool thread, of any pool, that the caller runs on. Null on every other thread.
  static PoolThread* current();
  /// The same, but null unless the caller runs in a handler, and so must wait by poll_until(). The
  /// domain's log callback can run inside the worker, which must not be polled from there.
  static PoolThread* of_handler();
  /// Like a wait on `changed`, but a handler goes on polling its thread's worker.
  static bool wait(std::unique_lock<std::mutex>& lock, std::condition_variable& changed,
                   const Condition& done, TimePoint deadline = TimePoint::max());

  /// Queues `call` for its connection. Lock-free, with a system call only if the thread sleeps.
  void submit(Pending& call);
  /// Runs `task` on the pool thread, after all calls submitted so far, and waits for it. It may run
  /// while a handler waits, so it must neither wait nor run any of the user's code.
  void call(os::Task task);
  /// Whether this is a child of fork(), which does not have the thread.
  [[nodiscard]] bool inherited() const { return process_.inherited(); }

  // For the pool thread only.

  [[nodiscard]] Worker& worker() const { return *worker_; }
  /// Polls the worker, and runs no handler, until `done`. False if `timeout` passed first.
  /// `ends_here` means that only this thread's own work can make `done` true.
  bool poll_until(const Condition& done, Duration timeout, bool ends_here);
  /// Calls the connection's retry() when the worker has done something.
  void retry_later(os::IntrusiveList<PoolConnection>::Entry& connection) {
    backlogged_.add(connection);
  }
  /// These two run the inbox's deliver(), or `task`, at the next turn of the handlers.
  void deliver_later(os::IntrusiveList<PoolInbox>::Entry& inbox) { due_.add(inbox); }
  void run_later(os::Task task) { deferred_.push_back(std::move(task)); }
  /// Runs the user's code. Returns what its exception said, if it threw one.
  std::optional<std::string> call_user(const std::function<void()>& body) const;

  /// Arrivals that are not in use, so that a message needs no allocation.
  std::vector<std::unique_ptr<PoolArrival>> spare_arrivals;

 private:
  bool poll() override;
  bool arm() override;
  [[nodiscard]] bool awaits_answer() const override;
  bool take_calls();
  bool poll_worker();
  bool arm_worker();
  bool run_handlers();
  void sleep_in_handler(Duration limit);

  os::ProcessMark process_;
  std::unique_ptr<Worker> worker_;
  os::EventFd doorbell_;
  std::atomic<Pending*> submitted_{nullptr};  // Newest first.
  std::atomic<bool> asleep_{false};
  bool armed_ = false;
  bool in_handler_ = false;  // And not in a poll or a task that the handler has caused.
  os::IntrusiveList<PoolConnection> backlogged_;
  os::IntrusiveList<PoolInbox> due_;
  std::vector<os::Task> deferred_;
  std::shared_ptr<os::Mailbox> mailbox_;         // The loop's.
  std::unique_ptr<os::LoopThread> loop_thread_;  // Last, so that it ends first.
};

}  // namespace farblock::fabric::detail
