// One queue's side of its volume's WriteGate: keeps the changes that have to wait.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "export/write_gate.h"
#include "os/thread/thread.h"

namespace farblock::exports {

/// What a QueueGate notes on each request. Without a guard it stays as it is made.
struct GateMarks {
  bool met_guard = false;  ///< There was a guard during the present attempt.
  bool repeated = false;   ///< It has failed for lack of space before.
};

/// Thread: its worker's.
class QueueGate {
 public:
  struct Callbacks {
    /// Lists the changes that have passed and not ended, and sets their GateMarks::met_guard.
    std::function<std::vector<const volume::Request*>()> changes_in_flight;
    /// The request is no longer held. It has to call passes() again.
    std::function<void(volume::Request&)> resume;
  };

  /// `mailbox` is the worker's.
  QueueGate(WriteGate& gate, std::shared_ptr<os::Mailbox> mailbox, Callbacks callbacks)
      : gate_(gate), mailbox_(std::move(mailbox)), callbacks_(std::move(callbacks)) {}
  QueueGate(const QueueGate&) = delete;
  /// The queue must have no change in flight.
  ~QueueGate();

  /// Call it before the queue's first change.
  void join();

  /// While this is false, a change need not call passes().
  [[nodiscard]] bool is_guarded() const { return gate_.guarded_.load(std::memory_order_acquire); }
  /// If it returns false, it holds the request. A change that passes must start before the worker
  /// runs its next task, or else call this again.
  bool passes(volume::Request& change, GateMarks& marks);
  /// Call it when a change with `met_guard` can no longer touch the volume. Returns true if it has
  /// failed for space that a snapshot may have taken, and should be repeated.
  bool end_change(const volume::Request& change, GateMarks& marks);
  void drop_held() { held_ = {}; }

 private:
  friend WriteGate;

  // These two are for any thread, while the gate knows the queue.
  void ask_for_report();
  void wake();

  bool asks_gate(const volume::Request& change);
  void retry_held();

  WriteGate& gate_;
  const std::shared_ptr<os::Mailbox> mailbox_;
  const Callbacks callbacks_;
  std::shared_ptr<QueueGate*> self_;  // For posted tasks. The destructor points it at null.
  std::atomic<bool> wants_wake_{false};
  volume::RequestList held_;
};

}  // namespace farblock::exports
