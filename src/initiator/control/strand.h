// Runs the control work of many sessions on one thread, and on more only while some of it blocks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "os/fd.h"
#include "os/thread/thread.h"

namespace farblock::initiator {

class StrandPool;

/// One session's control work. It runs on one of the pool's threads at a time, and may block. Each
/// turn runs the tasks that were posted, in order, and then the step. Thread: any.
class Strand {
 public:
  /// Returns when to be called again at the latest, or nothing to end the strand.
  using Step = std::function<std::optional<TimePoint>(TimePoint now)>;

  explicit Strand(std::shared_ptr<StrandPool> pool) : pool_(std::move(pool)) {}

  /// Nothing runs before this call. After it, call join() before destroying or stopping anything.
  void start(Step step);
  /// A strand that has ended drops the task.
  void post(os::Task task);
  /// Gives it a turn soon.
  void wake() { post({}); }
  /// Waits until the step has ended the strand. Not from the strand itself.
  void join();
  /// Whether the caller is one of its tasks or its step.
  [[nodiscard]] bool is_current() const;

 private:
  friend class StrandPool;
  enum class State : std::uint8_t { kNew, kAsleep, kReady, kRunning, kWokenWhileRunning, kEnded };

  const std::shared_ptr<StrandPool> pool_;
  // Guarded by the pool's lock.
  Step step_;
  State state_ = State::kNew;
  std::vector<os::Task> tasks_;
  TimePoint time_;  // While it is asleep, its deadline. While it is ready, since when.
};

/// The threads that run strands. There is one, until a strand has waited kMaxWaitForThread because
/// all are in other strands. Their number then doubles, and those that find no work end at once.
/// A thread that never blocks must watch fd() and call on_timer(). Thread: any.
class StrandPool {
 public:
  static constexpr std::chrono::milliseconds kMaxWaitForThread{20};

  static Result<std::shared_ptr<StrandPool>> start();
  explicit StrandPool(os::TimerFd timer) : timer_(std::move(timer)) {}
  /// Joins the threads, and closes fd(). Every strand that was started must have ended.
  void stop();

  /// Readable while timer_is_due().
  [[nodiscard]] int fd() const { return timer_->fd(); }
  [[nodiscard]] bool timer_is_due() const { return os::now() >= timer_set_for_.load(); }
  /// Wakes the strands whose deadlines have passed, and starts threads for those that wait.
  void on_timer();

 private:
  friend class Strand;
  using Threads = std::list<std::jthread>;

  void serve(Threads::iterator self);
  // All others need the lock.
  void run_turn(Strand& strand, std::unique_lock<std::mutex>& lock);
  void wake(Strand& strand);
  Result<> add_thread();
  [[nodiscard]] TimePoint time_to_grow() const;
  [[nodiscard]] TimePoint next_timer() const;
  void bring_timer_forward();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable strand_ended_;
  std::deque<Strand*> ready_;
  std::set<std::pair<TimePoint, Strand*>> asleep_;
  std::optional<os::TimerFd> timer_;
  std::atomic<TimePoint> timer_set_for_{TimePoint::max()};
  Threads threads_;
  Threads ended_threads_;  // At most one, which the next to end joins.
  std::size_t idle_threads_ = 0;
  TimePoint last_growth_;
  bool stopping_ = false;
};

}  // namespace farblock::initiator
