// Shares one Worker among Python's threads, its event loops and a background thread.
#pragma once

#include <functional>

#include "farblock/fabric.h"
#include "task.h"

namespace farblock::fabric::python {

/// Whoever has the turn polls the worker for everyone. A caller takes the turn and polls on its own
/// thread, since handing each call to another thread would cost more than most calls take. The
/// background thread polls whenever callers do not, so peers are always served.
///
/// Nothing that has the turn waits for the GIL. Thread: any, and without the GIL but for post() and
/// stop().
class Driver {
 public:
  /// The right to use the worker, its endpoints and the tasks.
  class Turn {
   public:
    /// Interrupts a thread that is waiting in the worker.
    explicit Turn(Driver& driver);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Driver& driver_;
  };

  explicit Driver(std::unique_ptr<Worker> worker) : worker_(std::move(worker)) {}
  [[nodiscard]] bool has_descriptors() const { return doorbell_.fd() >= 0; }

  /// Starts the task, and waits for up to `limit`. Returns whether it is done. If not, the
  /// background thread sees to it.
  bool run(Task& task, Duration limit);
  /// Starts the task for an event loop. Returns whether it is done; otherwise `notifier` will say.
  bool start(Task& task, std::shared_ptr<Notifier> notifier);
  /// Runs `work` with the turn, and passes on what it has posted.
  void call(const std::function<void()>& work);
  /// Has `work` run with the turn, and never blocks. It is dropped once the worker is gone.
  void post(std::function<void()> work);

  /// For an event loop: a descriptor of its own, which is readable when it should call pump().
  /// Negative on failure, and once the worker is gone.
  int duplicate_fd();
  void pump();

  /// The background thread's work. Returns after stop().
  void serve();
  void stop();
  /// After serve(): polls until `finished`, which runs with the turn, returns true, or until
  /// `deadline`. Returns whether it did.
  bool poll_until(const std::function<bool()>& finished, Clock::time_point deadline);

  // These two need the turn.
  [[nodiscard]] Worker* worker() const { return worker_.get(); }
  void destroy_worker();

 private:
  void poll();
  bool wait_unless_wanted(Duration limit, unsigned own_callers);
  void arm_for_loop();
  void stand_back(std::uint64_t turns_seen);
  void sleep(std::optional<Duration> limit, int other_fd = -1);

  std::mutex turn_;
  std::mutex worker_mutex_;  // Keeps the worker alive for those who lack the turn.
  std::unique_ptr<Worker> worker_;
  Doorbell doorbell_;  // Wakes the background thread.

  std::atomic<unsigned> callers_{0};     // Threads that have a Turn or are waiting for one.
  std::atomic<unsigned> displaced_{0};   // Callers that gave up the turn, and await an answer.
  std::atomic<std::uint64_t> turns_{0};  // How many have ended.
  std::atomic<bool> in_wait_{false};     // The thread with the turn may be asleep in the worker.
  std::atomic<bool> asleep_{false};      // The background thread has no timer running.
  std::atomic<bool> urged_{false};       // The background thread should take over at once.
  std::atomic<bool> stopping_{false};
  bool needs_background_ = false;  // Set during a turn, for its end.
};

}  // namespace farblock::fabric::python
