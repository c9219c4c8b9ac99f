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

/// Something that a Loop polls while it has work, and otherwise leaves to its descriptors.
class Poller {
 public:
  virtual ~Poller() = default;

  /// Takes a batch and submits what came of it, without blocking; whether there was any work.
  virtual bool poll() = 0;

  /// Prepares to be left alone: from now on, new work makes one of its descriptors readable.
  /// False if there is work already. The next poll() ends this state and clears the descriptors.
  virtual bool arm() { return true; }

  /// Whether it has started something, such as a request to a peer, whose end poll() will find.
  [[nodiscard]] virtual bool awaits_answer() const { return false; }

 private:
  friend class Loop;
  bool hot_ = false;
  bool worked_ = false;  // Since the loop last looked for idle sources.
};

/// Where and how a Loop's thread runs.
struct LoopOptions {
  std::optional<unsigned> cpu;  ///< The core that it is pinned to.
  /// It neither sleeps nor yields, for a core that nothing else needs.
  bool busy_poll = false;
};

/// Thread: only its own, unless a call says otherwise. Sources may add, wake and remove sources.
class Loop {
 public:
  static Result<std::unique_ptr<Loop>> create();
  Loop(Epoll epoll, std::shared_ptr<Mailbox> mailbox)
      : epoll_(std::move(epoll)), mailbox_(std::move(mailbox)) {}
  ~Loop() { mailbox_->close(); }

  /// Polls `source` soon, and whenever `fd` is readable. Call it for each of its descriptors.
  Result<> watch(Poller& source, int fd);
  /// The same, but only at each write to `fd`, which therefore need never be read.
  Result<> watch_edges(Poller& source, int fd);
  void unwatch(int fd) { epoll_.remove(fd); }
  /// Call it, and unwatch its descriptors, before a source is destroyed.
  void forget(Poller& source);

  /// Polls `source` soon. For work that was handed to it by a call, not through a descriptor.
  void wake(Poller& source) {
    source.worked_ = true;
    if (!source.hot_) heat(source);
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

  [[nodiscard]] PollCounts counts() const { return counts_; }

 private:
  void heat(Poller& source);
  bool poll_hot();
  void cool(bool even_busy);
  void collect(int timeout_ms);
  void attend_to_others(std::size_t most_idle_hot);
  [[nodiscard]] Awaited awaited() const;

  Epoll epoll_;
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<Poller*> hot_;  // Forgotten ones are null until the next cool().
  PollCounts counts_;
  TimePoint collected_;
  TimePoint cooled_;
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
