// Lets a snapshot hold back the requests that would change a volume, on every queue and data path.
#pragma once

#include <cstdint>
#include <memory>

#include "farblock/result.h"

namespace farblock::exports {

/// A snapshot's side of the gate. Thread: any worker. No call may block for long.
class ChangeGuard {
 public:
  virtual ~ChangeGuard() = default;

  /// Whether a request may change the range now. After false the request waits, and the guard calls
  /// WriteGate::wake() when it is worth asking again. It may be asked again at any time.
  virtual bool admits(std::uint64_t offset_bytes, std::uint64_t length_bytes) = 0;
  /// A change has failed for lack of space. Returns true if the guard gives its own space up. The
  /// request then waits for admits() again, and is repeated.
  virtual bool yields_space() = 0;
};

/// Each ExportedVolume has one. Without a guard it costs a request nothing. Thread: not a worker.
class WriteGate {
 public:
  /// Fixes a moment: every change that began before it has ended on return, and every later one
  /// asks `guard`. The guard must admit nothing and read nothing of the volume until then. Blocks.
  /// Errors: kTimedOut if earlier changes do not end; the guard is then not added.
  Result<> add(std::shared_ptr<ChangeGuard> guard);
  /// Lets the requests go on that wait for it.
  void remove(const ChangeGuard& guard);
  /// Has the waiting requests ask again. Does not block.
  void wake();
};

}  // namespace farblock::exports
