// A disk's attachment to a volume, with the control over the claim that a bridge needs.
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
#include "os/clock.h"

namespace farblock::initiator {

/// The claim and the flush state, saved so that a restarted process can continue the session. It
/// may lie in shared memory, and is consistent whenever the process dies. All zeros mean that there
/// is nothing to resume.
struct alignas(8) ResumeState {
  // Call these two only while no session is updating the state.
  [[nodiscard]] bool has_claim() const;
  /// Makes the next claim a new one. Unflushed or lost writes stay recorded.
  void forget_claim();

  std::array<std::uint64_t, 8> words;
};
static_assert(sizeof(ResumeState) == 64);

/// What a session asks for when it next attaches, and again at each reconnect.
struct AttachOptions {
  enum class Access : std::uint8_t {
    kRead,
    kWrite,
    /// Keeps the claim without writing, and yields it to the same guest on another host. The
    /// session then continues as a reader, and its next request for the claim is refused.
    kPause,
    /// Like kPause, for a guest whose rings are running: losing the claim ends the session.
    kStandBy,
  };

  Access access = Access::kRead;
  std::string name;            ///< The client name to attach under. Empty: DiskOptions::name.
  std::uint64_t guest = 0;     ///< A hash of where the guest's first ring lies.
  std::uint64_t position = 0;  ///< A hash of the rings' indices. It counts while they are stopped.
  /// The rings' position when they came to this host; 0 if the guest cannot be the continuation of
  /// a paused writer.
  std::uint64_t started_at = 0;
  /// Set if the guest has migrated here: how long to wait for its source to pause. No request is
  /// sent meanwhile, and the session ends if the guest does not get the claim.
  std::optional<Duration> migrated;
  /// The guest has read without the claim since this mark. A new claim is refused if the volume has
  /// been written since.
  std::optional<block::WriteMark> read_since;
  /// If `read_since` is empty, take a mark for it before attaching as a reader.
  bool marks_reads = false;
};

/// The address at which a session last attached, and the volume that it found there.
struct LastKnownPath {
  std::string address;
  std::uint64_t identity = 0;
  std::string volume;
};

struct SessionOptions {
  /// A writable disk takes the claim when it first attaches. If false, writes fail until a claim.
  bool claim_at_once = true;
  /// Retry the first attach like any reconnect, unless every target says that it has no such
  /// volume. If false, the session ends once every address has failed.
  bool wait_for_target = false;
  /// From an earlier session. Its address is tried first, and others must lead to the same volume.
  LastKnownPath last_path;
  /// An earlier session's last problem, which the first attach does not log again.
  std::string logged_problem;
  /// What the error tells its reader to do if the volume comes back as a different one.
  const char* new_volume_remedy = "open the disk anew";
  /// Called when the session attaches, loses its target or ends, when a claim is answered, and when
  /// the volume grows. It runs in the session's strand, so it must not make the blocking calls.
  std::function<void()> on_change;
};

struct SessionStatus {
  bool connected = false;
  bool ended = false;
  bool holds_claim = false;
  std::string problem;      ///< Why it is not connected; empty until an attempt has failed.
  LastKnownPath last_path;  ///< Empty before the first attach.
  std::uint64_t reconnects = 0;
  std::optional<block::WriteMark> reading_since;  ///< See AttachOptions::read_since.
};

/// While the target is unreachable, requests wait for DiskOptions::io_timeout, or without limit if
/// that is zero. A session *ends* when it is abandoned, when another writer takes the volume
/// (kFenced), or when the volume comes back as a different one (kDataLost). From then on every
/// request fails at once.
/// Thread: any. No request may be in flight during begin_claim(), begin_reading() or release().
class Session : public Backend {
 public:
  /// Blocks until the session is attached. Errors: kTimedOut, with the last cause; why it ended.
  virtual Result<> wait_attached(Duration timeout = Duration::max()) = 0;
  [[nodiscard]] virtual bool attached() const = 0;
  [[nodiscard]] bool ended() const { return failure() != Errc::kOk; }
  [[nodiscard]] virtual SessionStatus status() const = 0;
  /// Rises a few times a second while requests wait for the volume's limits.
  [[nodiscard]] virtual std::uint64_t wait_notices() const = 0;

  /// Like Disk::register_memory, with all of the fabric's options except `access`.
  Result<Buffer> register_buffer(std::span<std::byte> memory, fabric::RegionOptions options) {
    return Internals::make_buffer(*this, register_memory(memory, options));
  }

  /// Sets the addresses and the key for the next connect, and keeps the present connection. The
  /// transport must stay the same. Does not block.
  virtual void redirect(std::vector<DiskAddress> addresses, std::optional<Key> key) = 0;

  /// Asks for the claim if the disk is writable, without waiting for the target. `resume`, if
  /// given, is read once and then updated until release() returns or begin_claim() replaces it.
  virtual void begin_claim(ResumeState* resume, AttachOptions options) = 0;
  /// Attaches again without the claim, and does not wait for the target.
  virtual void begin_reading(AttachOptions options) = 0;
  /// Succeeds once the claim is held and no request of an earlier session of this name can touch
  /// the volume or the memory.
  /// Errors: kTimedOut if there is no answer yet; why the session ended; or a refusal, after which
  ///   the disk can still read and ask again: kBusy with the holder's name, kDataLost (see
  ///   AttachOptions::read_since), kReadOnly or kAccessDenied.
  virtual Result<> await_claim(Duration timeout) = 0;

  /// Flushes if there are unflushed writes, and stops writing even if that fails. It gives up the
  /// claim unless `options` ask for a pause. The resume state keeps the generation, so a claim that
  /// resumes from it is refused if there was another writer in between. Blocks like a request.
  virtual Result<> release(AttachOptions options) = 0;

  /// Ends the session without blocking. Blocked calls return `why`. Each request completes with its
  /// code, from its queue's poll(), as soon as nothing can touch the request's memory.
  virtual void abandon(Error why) = 0;
};

/// Starts to attach, and returns without waiting. The addresses are paths to one volume, all of one
/// transport. Until the session has attached, its info() holds only the transport.
Result<std::shared_ptr<Session>> open_session(const std::vector<std::string>& addresses,
                                              const DiskOptions& options,
                                              SessionOptions session_options = {});

/// Wraps a backend in the public class. Of `options` it uses only `writable`.
inline Disk make_disk(std::shared_ptr<Backend> backend, const DiskOptions& options) {
  return Internals::make_disk(std::move(backend), options.writable);
}

/// Has `loop` poll `poller`, which polls and arms the queue, whenever the queue has work. Call
/// leave_loop() before either is destroyed. Thread: the loop's.
inline Result<> join_loop(Queue& queue, os::Loop& loop, os::Poller& poller) {
  return Internals::backend_of(queue).join(loop, poller);
}
inline void leave_loop(Queue& queue, os::Loop& loop) { Internals::backend_of(queue).leave(loop); }

/// The totals of the queue's fabric worker, or zeros if it has none. Thread: the queue's.
fabric::Counters counters_of(const Queue& queue);

}  // namespace farblock::initiator
