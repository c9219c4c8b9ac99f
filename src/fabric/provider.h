// What a provider implements. All else in the fabric is written once, above this.
//
// The core gives each link *frames* (bounded messages), and on one-sided providers reads and
// writes. It checks rights and bounds first, keeps the order of completions, and has every
// deadline. Memory that a provider cannot reach directly is moved by the core, in frames.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "os/bytes.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/socket/socket.h"

namespace farblock::fabric {

/// Where to listen or connect: `ip`, or else `path`, which is the socket of shm:PATH or the TEXT of
/// SCHEME://@TEXT. With neither, a listener picks its own place.
struct ProviderAddress {
  std::optional<os::IpAddress> ip;
  std::string path;
  os::SocketAccess access;  ///< Of a listener's socket file.
};

class Gate;

/// A region, as a provider sees it. Thread: any. It outlives its exports, and the memory outlives
/// it, unless revoke() has said true.
class Registration {
 public:
  virtual ~Registration() = default;

  /// Ends all remote access, without blocking; whether nothing can touch the memory any more. Asked
  /// again until it is so. Meanwhile the core asks each peer to drop its Import, and destroys the
  /// Export when it has. Our own reads and writes may no longer use the region.
  virtual bool revoke() { return true; }

  /// False if the provider's reads and writes cannot use this memory at our end.
  bool usable_locally = true;
  /// Peers' writes may leave its pages clean, so the core dirties them before a sync.
  bool bypasses_page_tables = false;
  /// Set by the core; see fabric/core/zero_copy_send.h.
  bool allows_late_reads = false;
  /// revoke() breaks the links that go on using the region, as a device does with a stale key. The
  /// core then calls it only when the peers have dropped their keys, or have had time to.
  bool revoke_breaks_links = false;
};

namespace detail {
/// The part of a region that a provider may see.
struct RegionHead {
  std::unique_ptr<Registration> registration;
};
}  // namespace detail

/// The provider's side of a slice's region; null if it has none.
inline Registration* registration_of(const Slice& slice) {
  return slice.region == nullptr ? nullptr : slice.region->registration.get();
}

/// One peer's access to one region. Destroyed on its link's thread, before the link: after the peer
/// has dropped its Import, or after on_drained().
class Export {
 public:
  virtual ~Export() = default;
  /// For the peer's Link::import_region; at most kMaxKeyBytes.
  std::vector<std::byte> key;
};

inline constexpr std::size_t kMaxKeyBytes = 2048;

/// A peer's region. Destroyed before its link, and only when no work or hold uses it.
class Import {
 public:
  virtual ~Import() = default;
  /// The region's first byte, safe to use until release(); null if that is not possible. Holds
  /// nest.
  virtual std::byte* hold() { return nullptr; }
  /// False if the memory was damaged meanwhile.
  virtual bool release() { return true; }
};

/// The most in a frame's `head` and `body` together.
inline constexpr std::size_t kMaxFrameHeadBytes = 512;
/// Every link carries at least this much payload in a frame.
inline constexpr std::size_t kMinFramePayloadBytes = 4096;

/// The peer gets `head` and `body` joined as its head, and `payload` as its payload. The first two,
/// and the list of slices, are valid only during the call. The payload may be unregistered.
struct Frame {
  Bytes head;
  Bytes body;
  std::span<const Slice> payload;
  std::size_t payload_bytes = 0;
};

/// Between up to kMaxSlices registered, non-empty slices and one range of a peer's region, within
/// its bounds and rights. Never empty. Splitting it to fit the device is the provider's job.
struct Transfer {
  std::span<const Slice> local;
  std::size_t size_bytes = 0;
  Import* region = nullptr;
  std::uint64_t offset_bytes = 0;
  std::optional<std::uint32_t> immediate;  ///< Writes only, and only if LinkLimits::immediates.
};

enum class WorkId : std::uint64_t {};

enum class Posted : std::uint8_t {
  kDone,     ///< Taken, and its buffers are free (a read's is filled). No on_done() follows.
  kPending,  ///< Taken. on_done() follows, with no further post needed, unless the link ends.
  kBusy,     ///< Not taken. on_writable() follows, unless the link ends.
  /// Of a read or write: not taken, since the peer has withdrawn the region. The link goes on.
  kWithdrawn,
};

struct LinkLimits {
  /// The most payload that this link sends, and receives, in an ordinary frame.
  std::size_t frame_payload_bytes = kMinFramePayloadBytes;
  /// If larger: frames may have this much payload, which LinkEvents::place() directs.
  std::size_t placed_payload_bytes = 0;
  /// Whether export_region(), read() and the writes exist.
  bool one_sided = false;
  /// Whether both ends can carry an immediate with a write.
  bool immediates = false;
  /// Whether writes of the same bytes land in posting order.
  bool ordered_writes = false;
};

/// The core's side of a link. A provider calls it only from ProviderWorker::poll(), with one
/// exception: on_failed(), which only takes note, may come from any call. From inside these the
/// core may post to any link, export, import, connect, and destroy a listener, but will not close
/// or destroy a link.
class LinkEvents {
 public:
  /// Both views are valid only during the call.
  virtual void on_frame(Bytes head, Bytes payload) = 0;
  /// Optional, for a byte stream: where a frame's payload should go. Fill it, then call on_frame()
  /// with the same head and that payload, before any other frame. Null: the frame must be an
  /// ordinary one; if it is too large for that, fail the link. The memory stays valid until then,
  /// or until on_drained().
  virtual std::byte* place(Bytes head, std::size_t payload_bytes) = 0;
  virtual void on_immediate(std::uint32_t immediate, std::size_t size_bytes) = 0;
  /// In any order.
  virtual void on_done(WorkId id) = 0;
  virtual void on_writable() = 0;
  /// The link is broken or could not be made (kRefused if nothing listens). When the peer closed
  /// it, deliver the frames that came first. Further posts give kBusy; close() follows.
  virtual void on_failed(Error error) = 0;
  /// After close(): nothing can touch a buffer of this link's work, nor a region through its
  /// exports. The last call.
  virtual void on_drained() = 0;
  /// Null unless this end has a key. It outlives the link. Any call may ask.
  virtual Gate* gate() { return nullptr; }

 protected:
  ~LinkEvents() = default;
};

/// A reliable connection. Thread: its worker's. No call blocks, and posts do not allocate or lock.
/// Until it is established posts give kBusy. Frames and immediates arrive in posting order, after
/// all earlier writes are visible; a read sees all earlier writes. Back-pressure is the link's job:
/// it never drops a frame, and always takes in what arrives, even while it cannot send.
class Link {
 public:
  /// After on_drained(), or without it when the worker is being destroyed.
  virtual ~Link() = default;

  /// Asked once the first frame has arrived. The sizes must be the same at both ends.
  [[nodiscard]] virtual LinkLimits limits() const = 0;
  /// Such as "192.0.2.1:40312" or "process 812".
  [[nodiscard]] virtual std::string peer_name() const = 0;
  /// Our end's IP address and port, if it has one. Asked once the first frame has arrived.
  [[nodiscard]] virtual std::optional<os::IpAddress> local_address() const { return std::nullopt; }

  /// True: with a gate, the link has it passed before it is established, and fails otherwise.
  /// False: the core does that, in frames.
  [[nodiscard]] virtual bool proves_keys() const { return false; }
  /// The core has had the gate passed. Until then the peer should get no further than frames.
  virtual Result<> on_proven() { return {}; }

  virtual Posted send(WorkId id, const Frame& frame) = 0;
  virtual Posted write(WorkId /*id*/, const Transfer& /*transfer*/) { return Posted::kBusy; }
  virtual Posted read(WorkId /*id*/, const Transfer& /*transfer*/) { return Posted::kBusy; }
  /// Stores the 8 bytes of `word` as they lie in memory, all at once. The address is aligned.
  virtual Posted write_word(WorkId /*id*/, Import& /*region*/, std::uint64_t /*offset_bytes*/,
                            std::uint64_t /*word*/) {
    return Posted::kBusy;
  }

  /// Gives the peer direct access; its key travels in a frame that is posted next. Null if that is
  /// not possible. Never runs at the same time as, or after, that registration's revoke().
  virtual std::unique_ptr<Export> export_region(Registration& /*region*/) { return nullptr; }
  /// `key` and the rest come from the peer, and may be anything. A null value: use frames instead.
  virtual Result<std::unique_ptr<Import>> import_region(Bytes /*key*/, std::uint64_t /*size_bytes*/,
                                                        Access /*access*/) {
    return std::unique_ptr<Import>();
  }

  /// Memory that its work borrows may have been freed: from now on the processor must not touch
  /// any, not in close() either, which follows. It may come from inside any of the sink's calls.
  virtual void drop_work() {}

  /// Ends the link at once; unsent work may be lost. The only call to the sink after this is
  /// on_drained(), which comes with no help from a peer that is gone. No Import is held.
  virtual void close() = 0;
};

/// A connection that has reached a listener. It may move to another thread, to be adopted by any
/// worker of the domain, and may outlive the listener and its worker. Destroying it refuses it.
class Incoming {
 public:
  virtual ~Incoming() = default;
};

/// Thread: its worker's. It may be destroyed from inside any callback but its own.
class ProviderListener {
 public:
  virtual ~ProviderListener() = default;
  /// A place that peers can connect to.
  [[nodiscard]] virtual ProviderAddress place() const = 0;

  /// Set by the core, for when descriptors have run out: whether some will soon be free.
  std::function<bool()> make_room;
};

using OnIncoming = std::function<void(std::unique_ptr<Incoming>)>;

/// Thread: one at a time. Outlives its links and listeners.
class ProviderWorker {
 public:
  virtual ~ProviderWorker() = default;

  /// `on_incoming` is called from poll(), and adopts nothing until poll() has returned.
  virtual Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& place,
                                                           OnIncoming on_incoming) = 0;
  /// `source` is the address to connect from. If its port is 0, any port will do.
  virtual Result<std::unique_ptr<Link>> connect(const ProviderAddress& place,
                                                const std::optional<os::IpAddress>& source,
                                                LinkEvents& sink) = 0;
  virtual Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                              LinkEvents& sink) = 0;

  /// Hands over all that was posted since the last call: one doorbell for each link. Cheap if there
  /// is nothing.
  virtual void submit() = 0;
  /// Takes a bounded batch; whether anything happened. Its cost does not grow with idle links.
  /// A caller that only ever polls still gets every event.
  virtual bool poll() = 0;
  /// After submit(): true if fd() will become readable when poll() has work, false if it has now.
  /// The next poll() looks at everything that can have made fd() readable, and clears it.
  virtual bool arm() = 0;
  [[nodiscard]] virtual int fd() const = 0;
  /// If fd() is an epoll set whose members with a null token are left alone, that set. The core
  /// then adds its own descriptors to it, since each level of nested sets makes a wake-up slower.
  [[nodiscard]] virtual const os::Epoll* shared_epoll() const { return nullptr; }

  /// The clock of the core's deadlines; a simulation brings its own.
  [[nodiscard]] virtual TimePoint now() const { return os::coarse_now(); }

  Counters counters;
  /// The core that will poll it, if that is known and another thread sets it up. Set by the core.
  std::optional<unsigned> cpu;
};

/// Thread: any. Outlives its workers and registrations. In a child of fork(), the core neither
/// calls nor destroys anything that the parent's provider made.
class ProviderDomain {
 public:
  virtual ~ProviderDomain() = default;
  virtual Result<std::unique_ptr<ProviderWorker>> create_worker() = 0;
  /// May block. `options.fd` stays open as long as the registration. The memory may be read-only.
  virtual Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory,
                                                                const RegionOptions& options) = 0;
  /// Whether memory for peers should be allocated with a descriptor.
  [[nodiscard]] virtual bool shares_descriptors() const { return false; }
  /// See Domain::exposes_memory().
  [[nodiscard]] virtual bool exposes_memory() const { return false; }
};

/// What `farblock doctor` says of a provider.
struct Diagnosis {
  std::vector<std::string> findings;  ///< Versions, devices, ports: a line each.
  std::optional<Error> problem;       ///< Why it cannot work here, and the remedy.
};

/// A provider's entry points. Both may block.
struct Provider {
  /// `near` has the addresses of the host that was named, if any: a peer's, or one of our own.
  Result<std::unique_ptr<ProviderDomain>> (*open)(std::span<const os::IpAddress> near,
                                                  const DomainOptions& options);
  Diagnosis (*diagnose)();
};

/// A plug-in exports `extern "C" const Provider farblock_provider_v1`.
inline constexpr const char* kProviderSymbol = "farblock_provider_v1";

extern const Provider shm_provider;
extern const Provider tcp_provider;

}  // namespace farblock::fabric
