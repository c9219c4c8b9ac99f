// Lets a snapshot hold back the requests that would change a volume, on every queue and data path.
//
// A moment holds the changes that had passed the gate when its guard was added, and no others. A
// change passes once and as a whole. None that comes later is answered before every queue knows of
// the guard, so the moment never holds a change without those that were answered before it began.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "farblock/result.h"
#include "os/clock.h"
#include "volume/volume.h"

namespace farblock::exports {

class QueueGate;

/// A snapshot's side of the gate. Thread: any worker, under the gate's lock. No call may block for
/// long, or call WriteGate::add() or remove().
class ChangeGuard {
 public:
  virtual ~ChangeGuard() = default;

  /// Whether a request may change the range now. After false the request waits, and the guard calls
  /// WriteGate::wake() when it is worth asking again. It may be asked again at any time.
  virtual bool admits(std::uint64_t offset_bytes, std::uint64_t length_bytes) = 0;
  /// The guard reads the volume in aligned pieces of this size.
  [[nodiscard]] virtual std::uint64_t unit_bytes() const { return std::uint64_t{1} << 20; }
};

/// Each ExportedVolume has one. Without a guard it costs a request nothing. Thread: not a worker.
class WriteGate {
 public:
  /// Longer than a target waits for a client that has stopped in the middle of a write.
  static constexpr Duration kDefaultTimeout = std::chrono::seconds(60);

  /// Fixes a moment: every change that began before it has ended on return, and every later one
  /// asks `guard`. That starts while this call blocks, but only for units that no earlier change is
  /// still writing. Until it returns, the guard may read only the units that it was asked about.
  /// Errors: kTimedOut if earlier changes do not end; kCancelled. The guard is then removed.
  Result<> add(std::shared_ptr<ChangeGuard> guard, const std::stop_token& stop = {},
               Duration timeout = kDefaultTimeout);
  /// Lets the requests go on that wait for it. It gets no more calls.
  void remove(const ChangeGuard& guard);
  /// Has the waiting requests ask again. Does not block. Thread: any, also inside a guard's call.
  void wake();
  /// Says that the work for which requests wait goes on, so that their clients do not time them
  /// out. Call it a few times a second. Does not block. Thread: as wake().
  void tell_progress();

 private:
  friend QueueGate;

  struct Range {
    std::uint64_t begin_bytes;
    std::uint64_t end_bytes;
  };

  struct Moment {
    std::shared_ptr<ChangeGuard> guard;
    std::vector<QueueGate*> unheard;  // The queues that have not said what they have in flight.
    std::map<const volume::Request*, Range> unfinished;  // Earlier changes, in whole units.
    // A worker is slow to answer. The changes go on meanwhile, and the moment is fixed later.
    bool postponed = false;
  };

  void call_queues(Moment& moment);
  Result<> await_moment(std::unique_lock<std::mutex>& lock, Moment& moment,
                        const std::stop_token& stop, Duration timeout);

  // For QueueGate, on its worker.
  void join(QueueGate& queue);
  void leave(QueueGate& queue);
  void report(QueueGate& queue, const std::vector<const volume::Request*>& in_flight);
  bool admits(const volume::Request& change);
  void end_change(const volume::Request& change);

  std::atomic<bool> guarded_{false};
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::list<Moment> moments_;
  std::mutex queues_mutex_;  // Taken after `mutex_`, and after any lock of a guard.
  std::vector<QueueGate*> queues_;
};

}  // namespace farblock::exports
