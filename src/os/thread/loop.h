// The poll-then-sleep loop that every worker thread runs.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "farblock/result.h"
#include "os/fd.h"
#include "os/thread/thread.h"
#include "os/thread/waiter.h"

namespace farblock::os {

/// A Loop polls a poller while it has work. An idle one is armed, and costs nothing until one of
/// its descriptors becomes readable.
class Poller {
 public:
  virtual ~Poller() = default;

  /// Takes a batch and submits what came of it, without blocking. True if there was any work.
  virtual bool poll() = 0;

  /// From now on, new work must make one of its descriptors readable.
  /// False if there is work already. The next poll() ends this state and clears the descriptors.
  virtual bool arm() { return true; }

  /// Whether it has started something, such as a request to a peer, whose end poll() will find.
  [[nodiscard]] virtual bool awaits_answer() const { return false; }

 private:
  friend class Loop;
  bool active_ = false;
  bool worked_ = false;  // Since the loop last looked for idle pollers.
};

struct LoopOptions {
  std::optional<unsigned> cpu;  ///< The core that it is pinned to.
  /// It neither sleeps nor yields, for a core that nothing else needs.
  bool busy_poll = false;
};

/// Thread: only its own, unless a call says otherwise. Pollers may add, wake and remove pollers.
class Loop {
 public:
  static Result<std::unique_ptr<Loop>> create();
  Loop(Epoll epoll, std::shared_ptr<Mailbox> mailbox)
      : epoll_(std::move(epoll)), mailbox_(std::move(mailbox)) {}
  ~Loop() { mailbox_->close(); }

  /// Polls `poller` soon, and whenever `fd` is readable. Call it for each of its descriptors.
  Result<> watch(Poller& poller, int fd);
  /// The same, but only at each write to `fd`, which therefore need never be read.
  Result<> watch_edges(Poller& poller, int fd);
  void unwatch(int fd) { epoll_.remove(fd); }
  /// Call it, and unwatch its descriptors, before a poller is destroyed.
  void forget(Poller& poller);

  /// Polls `poller` soon. For work that was handed to it by a call, not through a descriptor.
  void wake(Poller& poller) {
    poller.worked_ = true;
    if (!poller.active_) activate(poller);
  }

  /// Any thread. Keep a copy of mailbox() to post to a loop that may be gone.
  void post(Task task) { mailbox_->post(std::move(task)); }
  [[nodiscard]] const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }

  /// Until stop(). With no work it polls while that pays, and then sleeps.
  void run();
  /// The same, but it never sleeps.
  void run_busy();
  /// Any thread. Tasks posted before it still run.
  void stop();

  /// Pollers report the requests that they serve, which decide how long polling pays.
  void count_requests(std::size_t count) { requests_ += count; }
  [[nodiscard]] std::uint64_t requests() const { return requests_; }

  [[nodiscard]] PollCounts counts() const { return counts_; }

 private:
  void activate(Poller& poller);
  bool poll_active();
  void arm_idle(bool even_if_busy);
  void take_events(int timeout_ms);
  void service_armed(std::size_t max_idle_active);
  [[nodiscard]] Awaited awaited() const;

  Epoll epoll_;
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<Poller*> active_;  // Forgotten ones are null until the next arm_idle().
  std::uint64_t requests_ = 0;
  PollCounts counts_;
  TimePoint events_taken_at_;
  TimePoint armed_at_;
  bool stopped_ = false;
};

/// A Loop on a thread of its own, which the destructor stops and joins.
class LoopThread {
 public:
  static Result<std::unique_ptr<LoopThread>> start(const std::string& name,
                                                   const LoopOptions& options = {});
  ~LoopThread();

  [[nodiscard]] Loop& loop() const { return *loop_; }
  /// Runs `task` on the loop and waits for it. Not from the loop's own thread.
  void call(Task task);

 private:
  LoopThread() = default;

  std::unique_ptr<Loop> loop_;
  std::jthread thread_;
};

}  // namespace farblock::os
