// A disk on a target, with the control over its claim and its waiting that a bridge needs.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "farblock/fabric.h"
#include "initiator/address.h"
#include "initiator/backend.h"
#include "initiator/native/wish.h"
#include "os/clock.h"

namespace farblock::initiator {

/// What a successor of this process needs to go on where it ended. It may lie in memory that is
/// shared with others, and is valid whenever the process dies. All zeros: nothing to resume.
struct alignas(8) ResumeState {
  /// These two only while no session keeps it up to date.
  [[nodiscard]] bool has_claim() const;
  /// Makes the next claim a new one. What is unflushed or lost stays so.
  void forget_claim();

  std::array<std::uint64_t, 8> words;
};
static_assert(sizeof(ResumeState) == 64);

/// Where a volume was found.
struct Sighting {
  std::string address;
  std::uint64_t identity = 0;
  std::string volume;  ///< Its name there.
};

struct SessionOptions {
  /// A writable disk takes the claim when it first attaches. If not, writes fail until a claim.
  bool claim_at_once = true;
  /// Keep trying to attach for the first time, as is always done later, unless each target has said
  /// that it has no such volume. If not, the session ends when each address has failed.
  bool wait_for_target = false;
  /// By an earlier session. That address is tried first, and another must have that very volume.
  Sighting last_seen;
  /// An earlier session's last problem, which this one's first attach does not log again.
  std::string logged_problem;
  /// The session has attached, lost its target or ended, a claim has its answer, or the volume has
  /// grown. Called from the session's own thread; it must not call the session's blocking
  /// functions.
  std::function<void()> on_change;
};

struct SessionStatus {
  bool present = false;  ///< The target is there.
  bool ended = false;
  bool holds_claim = false;
  std::string problem;  ///< Why it is not present; empty until an attempt has failed.
  Sighting last_seen;   ///< Empty before the first attach.
  std::uint64_t reconnects = 0;
  std::optional<protocol::WriteMark> reading_since;  ///< See Wish::read_since.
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
  [[nodiscard]] virtual SessionStatus status() const = 0;

  /// Disk::register_memory, with all of the fabric's options but `access`.
  virtual Result<Buffer> register_buffer(std::span<std::byte> memory,
                                         fabric::RegionOptions options) = 0;

  /// For the next connect; the present connection stays. The transport is the session's. No
  /// blocking.
  virtual void redirect(std::vector<DiskAddress> addresses, std::optional<Key> key) = 0;

  /// Asks for the claim if the disk is writable, and waits for no target. Call it with no request
  /// in flight. `resume`, if given, is read once and then kept up to date until release() returns
  /// or another begin_claim() gives another.
  virtual void begin_claim(ResumeState* resume, Wish wish) = 0;
  /// Attaches anew with no claim, and waits for no target. Call it with no request in flight.
  virtual void begin_reading(Wish wish) = 0;
  /// Succeeds once the claim is held, and nothing of an earlier session of this name can touch the
  /// volume or the memory.
  /// Errors: kBusy, with the holder's name, kDataLost (see Wish::read_since), kReadOnly or
  /// kAccessDenied, after which the disk can still be read and can ask again; kTimedOut if there is
  /// no answer yet; why it has ended.
  virtual Result<> await_claim(Duration timeout) = 0;
  Result<> claim(ResumeState* resume = nullptr) {
    begin_claim(resume, {.access = Wish::Access::kWrite});
    return await_claim(Duration::max());
  }

  /// Flushes if anything is unflushed, and stops writing, even if that flush fails: it gives the
  /// claim up, unless `wish` is for a pause. The resume state keeps the generation, so a claim that
  /// goes on from it is refused if another writer has come between. Blocks as long as a request
  /// would. Call it with no request in flight.
  virtual Result<> release(Wish wish) = 0;
  Result<> release() { return release({}); }

  /// Ends the session, without blocking. Blocked calls return `why`, and each request completes
  /// with its code, from its queue's poll(), as soon as nothing can touch its memory.
  virtual void abandon(Error why) = 0;
};

/// The public face of any backend. Of `options` it looks only at `writable`.
Disk make_disk(std::shared_ptr<Backend> backend, const DiskOptions& options);

/// The totals of the queue's fabric worker; zeros on `vhost:`. Thread: the queue's.
fabric::Counters counters_of(const Queue& queue);

}  // namespace farblock::initiator
