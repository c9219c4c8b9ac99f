// Holds a queue's requests until its volume's limits let them start.
#pragma once

#include <functional>
#include <optional>

#include "export/limit/limiter.h"
#include "os/intrusive_list.h"
#include "os/thread/loop.h"

namespace farblock::exports {

class QueueLimiter;

/// One worker's timer for all its queues that wait. Thread: the worker's.
class LimitTimer final : private os::Poller {
 public:
  /// Call this before any of the worker's requests can meet a limit.
  Result<> start(os::Loop& loop);

 private:
  friend QueueLimiter;

  void wake_at(TimePoint due);
  bool poll() override;

  std::optional<os::TimerFd> timer_;
  TimePoint due_ = TimePoint::max();  // The timer runs only while a queue waits.
  os::IntrusiveList<QueueLimiter> waiting_;
};

/// Thread: its worker's.
class QueueLimiter {
 public:
  struct Callbacks {
    /// The request is no longer held.
    std::function<void(volume::Request&)> resume;
    /// Called a few times a second while requests are held, with the oldest of them.
    std::function<void(const volume::Request&)> still_waiting;
  };

  QueueLimiter(Limiter& limiter, LimitTimer& timer, Callbacks callbacks)
      : limiter_(limiter), timer_(timer), callbacks_(std::move(callbacks)) {}
  ~QueueLimiter() { drop_held(); }

  /// While this is false, a request need not call passes().
  [[nodiscard]] bool has_limits() const { return limiter_.has_limits(); }
  /// If it returns false, it holds the request. A flush always passes.
  bool passes(volume::Request& request);
  /// Resumes all that it holds, whatever the limits.
  void resume_all();
  void drop_held();

 private:
  friend LimitTimer;

  void resume(volume::RequestList released) const;
  void on_due(TimePoint now);

  Limiter& limiter_;
  LimitTimer& timer_;
  const Callbacks callbacks_;
  Limiter::Line line_;
  TimePoint told_at_;  // Of the last still_waiting(), or of the start of the wait.
  os::IntrusiveList<QueueLimiter>::Entry entry_{this};
};

}  // namespace farblock::exports
