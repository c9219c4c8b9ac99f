// A task as Python sees it: waiting with Ctrl-C, cancelling, and holding its buffers.
#pragma once

#include "interpreter.h"  // Python.h must come first.

#include "engine.h"
#include "process.h"
#include "regions.h"

namespace farblock::fabric::python {

/// Shared by a domain's Python objects. The domain closes with the last of them.
class DomainHandle {
 public:
  explicit DomainHandle(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
  DomainHandle(const DomainHandle&) = delete;
  DomainHandle& operator=(const DomainHandle&) = delete;
  ~DomainHandle();

  /// Raises in a child of fork(). Needs the GIL.
  [[nodiscard]] const std::shared_ptr<Engine>& engine() const {
    process_.check("fabric Domain");
    return engine_;
  }
  [[nodiscard]] bool inherited() const { return process_.inherited(); }
  /// For destructors: has `object` closed with the turn, unless this is a child of fork().
  template <typename T>
  void close_later(std::shared_ptr<T> object) const {
    if (inherited()) return keep_for_ever(std::move(object));
    engine_->driver.post([dropped = std::move(object)] { dropped->close(); });
  }

  // These two need the GIL.
  const std::shared_ptr<RegionIndex> regions = std::make_shared<RegionIndex>();
  bool closed = false;

 private:
  ProcessMark process_;
  std::shared_ptr<Engine> engine_;
};

/// What one event loop watches for one domain. Thread: the loop's, with the GIL.
class LoopLink {
 public:
  explicit LoopLink(const DomainHandle& domain);
  LoopLink(const LoopLink&) = delete;
  LoopLink& operator=(const LoopLink&) = delete;
  ~LoopLink();

  /// The loop calls poll() when one of these is readable.
  [[nodiscard]] std::vector<int> fds() const;
  /// Returns the ids of the calls that have ended.
  std::vector<std::uint64_t> poll();
  [[nodiscard]] const std::shared_ptr<Notifier>& notifier() const { return notifier_; }

 private:
  ProcessMark process_;
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Notifier> notifier_ = std::make_shared<Notifier>();
  int worker_fd_ = -1;
};

/// Each is started once, by run() or start(). Thread: one with the GIL.
class Call {
 public:
  /// How long a cancelled read or write may go on before its connection is ended to stop it.
  static constexpr std::chrono::seconds kGrace{1};

  /// `borrowed` holds Python's memory until the task is done. `convert` makes the result, which is
  /// None if there is no such function.
  Call(std::shared_ptr<DomainHandle> domain, std::shared_ptr<Task> task,
       std::shared_ptr<void> borrowed = nullptr, std::function<Object()> convert = nullptr);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// Waits for the result. If a signal's handler raises, or `timeout` passes, it calls stop().
  Object run(std::optional<Duration> timeout);

  // For an event loop.
  [[nodiscard]] std::uint64_t id() const { return task_->id(); }
  /// Returns whether it has ended. Otherwise the link will give its id.
  bool start(const LoopLink& link);
  Object result();
  /// Cancels it, and blocks until it has ended. After `grace` that costs its connection.
  void stop(Duration grace = kGrace);

 private:
  /// Returns whether it has ended.
  bool cancel();
  void abort();
  void claim_start();
  void wait(bool done, std::optional<Clock::time_point> deadline);

  std::shared_ptr<DomainHandle> domain_;
  std::shared_ptr<Task> task_;
  std::shared_ptr<void> borrowed_;
  std::function<Object()> convert_;
  bool started_ = false;
  bool answered_ = false;  // The caller has its result or has cancelled.
};

}  // namespace farblock::fabric::python
