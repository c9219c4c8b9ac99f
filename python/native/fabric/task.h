// What one call from Python waits for, and how it learns of the end.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "farblock/result.h"

namespace farblock::fabric::python {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

/// An eventfd. Thread: any.
class Doorbell {
 public:
  Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  /// Negative if the process has run out of descriptors.
  [[nodiscard]] int fd() const { return fd_; }
  void ring() const;
  void clear() const;

 private:
  int fd_;
};

/// Tells an event loop which of its tasks have ended. Thread: any.
class Notifier {
 public:
  /// Readable while take() has something to return.
  [[nodiscard]] int fd() const { return doorbell_.fd(); }
  void push(std::uint64_t id);
  /// Promises a call of take(), which saves the system calls to announce tasks until then.
  void expect_take();
  std::vector<std::uint64_t> take();

 private:
  Doorbell doorbell_;
  std::mutex mutex_;
  std::vector<std::uint64_t> ended_;
  bool rung_ = false;
  bool take_follows_ = false;
};

/// Once a task is done(), the library no longer uses any memory of its caller's.
/// Thread: one that has the Driver's turn, unless a call says otherwise.
class Task : public std::enable_shared_from_this<Task> {
 public:
  virtual ~Task() = default;

  virtual void start() = 0;
  /// The caller has left. Ends the task as soon as that harms no other. If it has ended already,
  /// gives back what it took, such as a message.
  virtual void cancel() { finish_cancelled(); }
  /// After cancel(): hurries the end, at the cost of the connection.
  virtual void abort() {}
  /// Whether it takes a message or a connection, which may be long in coming.
  [[nodiscard]] virtual bool receives() const { return false; }

  /// Only the first call counts.
  void finish(std::optional<Error> failure = {});
  void finish_cancelled() { finish(Error{Errc::kCancelled, "the call was cancelled"}); }
  /// Has finish() push id().
  void report_to(std::shared_ptr<Notifier> notifier) { notifier_ = std::move(notifier); }

  // Thread: any.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  /// Sleeps until done(), or for `limit`. Returns done().
  bool sleep(Duration limit);
  /// Valid once done().
  [[nodiscard]] const std::optional<Error>& error() const { return error_; }

 protected:
  template <typename Derived>
  std::shared_ptr<Derived> shared(Derived* self) {
    return {shared_from_this(), self};
  }

 private:
  static inline std::atomic<std::uint64_t> last_id{0};

  const std::uint64_t id_ = ++last_id;
  std::atomic<bool> done_{false};
  std::optional<Error> error_;
  std::shared_ptr<Notifier> notifier_;
  std::mutex mutex_;
  std::condition_variable ended_;
};

}  // namespace farblock::fabric::python
