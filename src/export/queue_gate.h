// One queue's side of its volume's WriteGate: keeps the changes that have to wait for a snapshot,
// either to save their range or to give its space back.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "export/snapshot/space_loan.h"
#include "export/write_gate.h"
#include "os/thread/thread.h"

namespace farblock::exports {

/// What a QueueGate notes on each request. It stays as it is made until there is a snapshot.
struct GateMarks {
  bool met_guard = false;    ///< There was a guard during the present attempt, or it is a repeat.
  std::uint8_t repeats = 0;  ///< For lack of space.
  std::uint64_t returns_seen = SpaceLoan::returns();  ///< At some time before the present attempt.
};

/// Thread: its worker's.
class QueueGate {
 public:
  struct Callbacks {
    /// Lists the changes that have passed and not ended, and sets their GateMarks::met_guard.
    std::function<std::vector<const volume::Request*>()> changes_in_flight;
    /// The request is no longer held. It has to call passes() again.
    std::function<void(volume::Request&)> resume;
    /// See WriteGate::tell_progress(). It gets the oldest change that waits for a guard.
    std::function<void(const volume::Request&)> on_progress;
  };

  /// `filesystem` is the volume's, and `mailbox` the worker's.
  QueueGate(WriteGate& gate, FilesystemId filesystem, std::shared_ptr<os::Mailbox> mailbox,
            Callbacks callbacks)
      : gate_(gate),
        filesystem_(filesystem),
        mailbox_(std::move(mailbox)),
        callbacks_(std::move(callbacks)) {}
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
  /// Call it when a change with `met_guard` can no longer touch the volume.
  void end_change(const volume::Request& change, GateMarks& marks);
  void drop_held() { held_ = awaiting_space_ = {}; }

  /// For a change that has failed for lack of space, and has ended. Returns true if snapshots may
  /// be the cause. It then holds the change until they have given their space back.
  bool holds_for_space(volume::Request& change, GateMarks& marks);
  /// Has another thread take the snapshots' space back. Returns false if that cannot be done.
  bool recall_space();

 private:
  friend WriteGate;

  // These three are for any thread, while the gate knows the queue.
  void ask_for_report();
  void wake();
  void tell_progress();

  bool asks_gate(const volume::Request& change);
  void retry_held();
  void on_space_returned();

  WriteGate& gate_;
  const FilesystemId filesystem_;
  const std::shared_ptr<os::Mailbox> mailbox_;
  const Callbacks callbacks_;
  std::shared_ptr<QueueGate*> self_;  // For posted tasks. The destructor points it at null.
  std::atomic<bool> wants_wake_{false};
  volume::RequestList held_;
  volume::RequestList awaiting_space_;
  bool space_is_coming_ = false;  // on_space_returned() will be called.
};

}  // namespace farblock::exports
