// A disk on a target, with the control over its claim and its waiting that a bridge needs.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "farblock/fabric.h"
#include "initiator/backend.h"
#include "os/clock.h"

namespace farblock::initiator {

/// What a successor of this process needs to go on where it ended. It may lie in memory that is
/// shared with others, and is valid whenever the process dies. All zeros: nothing to resume.
struct alignas(8) ResumeState {
  std::array<std::uint64_t, 8> words;
};
static_assert(sizeof(ResumeState) == 64);

struct SessionOptions {
  /// A writable disk takes the claim when it first attaches. If not, writes fail until claim().
  bool claim_at_once = true;
  /// Keep trying to attach for the first time, as is always done later. If not, the session ends
  /// when each address has failed once.
  bool wait_for_target = false;
  /// The target is there (a null `cause`), or is gone or not there yet. Called for each change,
  /// from the session's own thread; it must not call the session's blocking functions.
  std::function<void(const Error* cause)> on_presence;
};

/// While the target is away, requests wait for DiskOptions::io_timeout, or without limit if that is
/// zero. When the session has *ended* they fail at once, for good: it was abandoned, another writer
/// took the volume (kFenced), or the volume came back as a different one (kDataLost).
/// Thread: any.
class Session : public Backend {
 public:
  /// Starts to attach, and does not wait for that. The addresses are paths to one volume, all of
  /// one fabric transport. Until it has attached, info() has only the transport.
  static Result<std::shared_ptr<Session>> start(const std::vector<std::string>& addresses,
                                                const DiskOptions& options,
                                                SessionOptions session_options = {});

  /// Blocks until the target is there. Errors: kTimedOut, with the last cause; why it has ended.
  virtual Result<> wait_attached(Duration timeout = Duration::max()) = 0;
  [[nodiscard]] virtual bool attached() const = 0;
  [[nodiscard]] virtual bool ended() const = 0;

  /// Takes the claim if the disk is writable, and returns once nothing of an earlier session of
  /// this name can touch the volume or the memory. Blocks as long as a request would. Call it with
  /// no request in flight. `resume`, if given, is read once and then kept up to date until
  /// release() returns or another claim() gives another.
  /// Errors: kBusy, with the holder's name, or kReadOnly, after which the disk can still be read
  ///   and claim() can be called again; kTimedOut; why it has ended.
  virtual Result<> claim(ResumeState* resume = nullptr) = 0;

  /// Flushes if anything is unflushed, and gives the claim up, even if that flush fails. Blocks as
  /// long as a request would. Call it with no request in flight.
  virtual Result<> release() = 0;

  /// Ends the session, without blocking. Blocked calls return `why`, and each request completes
  /// with its code, from its queue's poll(), as soon as nothing can touch its memory.
  virtual void abandon(Error why) = 0;
};

/// The public face of any backend. Of `options` it looks only at `writable`.
Disk make_disk(std::shared_ptr<Backend> backend, const DiskOptions& options);

/// The totals of the queue's fabric worker; zeros on `vhost:`. Thread: the queue's.
fabric::Counters counters_of(const Queue& queue);

}  // namespace farblock::initiator
