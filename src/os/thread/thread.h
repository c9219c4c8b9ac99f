// Threads of our own, and the ways to hand work to them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include "farblock/result.h"
#include "os/fd.h"

namespace farblock::os {

/// A callable that runs once and may own move-only things.
class Task {
 public:
  Task() = default;
  template <typename F, typename = std::enable_if_t<!std::is_same_v<F, Task>>>
  Task(F function) : body_(std::make_unique<Body<F>>(std::move(function))) {}

  void operator()() const { body_->run(); }
  explicit operator bool() const { return body_ != nullptr; }

 private:
  struct AnyBody {
    virtual ~AnyBody() = default;
    virtual void run() = 0;
  };
  template <typename F>
  struct Body final : AnyBody {
    explicit Body(F&& taken) : function(std::move(taken)) {}
    void run() override { function(); }
    F function;
  };

  std::unique_ptr<AnyBody> body_;
};

/// Starts a named thread that takes no asynchronous signal.
Result<std::jthread> start_thread(const std::string& name, Task body);

/// Errors: kInvalidArgument, with the usable cores, if this process may not run on `cpu`.
Result<> check_cpu(unsigned cpu);
Result<> pin_this_thread(unsigned cpu);
std::vector<unsigned> usable_cpus();

/// Tasks from any thread for one thread. Looking into an empty one takes no lock.
class Mailbox {
 public:
  static Result<std::shared_ptr<Mailbox>> create();
  explicit Mailbox(EventFd wake_up) : wake_up_(std::move(wake_up)) {}

  /// Any thread. After close() the task is dropped, and the answer is false.
  bool post(Task task);

  /// Runs the tasks posted so far, in order; false if there was none.
  bool run() { return !empty() && run_pending(); }
  [[nodiscard]] bool empty() const { return !pending_.load(std::memory_order_acquire); }
  /// Readable while not empty().
  [[nodiscard]] int fd() const { return wake_up_.fd(); }
  /// Drops what is pending.
  void close();

 private:
  bool run_pending();
  std::vector<Task> take_all(bool and_close);

  EventFd wake_up_;
  std::atomic<bool> pending_{false};
  std::mutex mutex_;
  std::vector<Task> tasks_;
  bool closed_ = false;
};

/// Runs `task`, which may block, on a thread of a process-wide pool. Nobody waits for it, so it
/// must own all that it touches. The pool grows while its threads are busy, and idle ones end.
Result<> run_in_background(Task task);

}  // namespace farblock::os
