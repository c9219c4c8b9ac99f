// The interface that a provider implements. The rest of the fabric, the *core*, is built on it.
//
// The core gives each link *frames* (messages of bounded size), and reads and writes if the link is
// one-sided. The core checks rights and bounds first, orders completions, and enforces every
// deadline. It sends data in frames when a provider cannot reach the memory directly.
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

/// How a provider differs from the others. Each declares this in fabric/setup/providers.cpp, so
/// that callers can ask before a plug-in is loaded.
struct Capabilities {
  bool uses_socket_path = false;  ///< An address is a Unix socket, which no other host can reach.
  bool uses_tcp_socket = false;   ///< A link is one TCP connection of the kernel's.
  /// A device may move the data instead of the CPU. The address then selects the device, which
  /// keeps the pages of registered memory.
  bool uses_device = false;
  bool pages_on_demand = false;    ///< Memory that may not be pinned uses on-demand paging.
  bool completes_at_post = false;  ///< A read or write has finished when its post returns.
  /// A region is withdrawn only when every worker that has exported it is polled.
  bool withdrawal_needs_polling = false;
  bool loopback_is_wildcard = false;  ///< A loopback listener serves every device, as in rdma_cm.
  bool encrypts = false;              ///< With a key, traffic goes through TLS 1.3.
  bool trusts_network = false;        ///< Domain::exposes_memory() can be true.
};

/// Where to listen or connect: `ip`, or else `path`, which is the socket of shm:PATH or the TEXT of
/// SCHEME://@TEXT. With neither, a listener picks its own address.
struct ProviderAddress {
  std::optional<os::IpAddress> ip;
  std::string path;
  os::SocketAccess access;  ///< The permissions of a listener's socket file.
};

class PskAuthenticator;

/// The provider's state for one region. Thread: any. It outlives its exports. The memory outlives
/// it, unless revoke() has returned true.
class Registration {
 public:
  virtual ~Registration() = default;

  /// Ends all remote access, without blocking. Returns true once nothing can touch the memory; the
  /// core calls it until then. Meanwhile the core asks each peer to drop its Import, and then
  /// destroys the Export. Local reads and writes may no longer use the region.
  virtual bool revoke() { return true; }

  /// False if the provider's reads and writes cannot use this memory as their local buffer.
  bool usable_locally = true;
  /// A peer's write may leave the pages clean, so the core dirties them before a sync.
  bool bypasses_page_tables = false;
  /// Set by the core; see fabric/core/zero_copy_send.h.
  bool allows_zero_copy_send = false;
  /// revoke() breaks a link that uses the region afterwards, as a device does for a stale rkey. The
  /// core then calls it only when the peers have dropped their rkeys, or have had time to.
  bool revoke_breaks_links = false;
  /// Peers' atomics are a device's, and not atomic with the CPU's. So the core leaves those that
  /// arrive in frames to Link::apply_atomic().
  bool needs_device_atomics = false;
};

namespace detail {
/// The part of a region that a provider may see.
struct RegionHead {
  std::unique_ptr<Registration> registration;
};
}  // namespace detail

/// Null if the slice has no registered region.
inline Registration* registration_of(const Slice& slice) {
  return slice.region == nullptr ? nullptr : slice.region->registration.get();
}

/// One peer's access to one local region. The core destroys it on its link's thread, before the
/// link: after the peer has dropped its Import, or after on_drained().
class Export {
 public:
  virtual ~Export() = default;
  /// The remote key, which the peer passes to Link::import_region(). At most kMaxRkeyBytes.
  std::vector<std::byte> rkey;
};

inline constexpr std::size_t kMaxRkeyBytes = 2048;

/// Access to a peer's region. The core destroys it before its link, when no work or hold uses it.
class Import {
 public:
  virtual ~Import() = default;
  /// Returns the region's first byte, safe to use until release(), or null. Holds nest.
  virtual std::byte* hold() { return nullptr; }
  /// Returns false if the memory was damaged while it was held.
  virtual bool release() { return true; }

  /// Whether Link::atomic() may be used. Set it only if that is atomic with what all other peers of
  /// the region do, and with what its owner does for them.
  bool takes_atomics = false;
  bool finishes_atomics_at_post = false;  ///< Link::atomic() never returns kPending.
};

/// The limit on a frame's `head` and `body` together.
inline constexpr std::size_t kMaxFrameHeadBytes = 512;
/// Every link carries at least this much payload in a frame.
inline constexpr std::size_t kMinFramePayloadBytes = 4096;

/// The peer receives `head` and `body` joined as its head. These two, and the list of slices, are
/// valid only during the call. The payload may be in unregistered memory.
struct Frame {
  Bytes head;
  Bytes body;
  std::span<const Slice> payload;
  std::size_t payload_bytes = 0;
  /// The peer's LinkEvents::look_ahead() can place the payload, if the head arrives early.
  bool allows_look_ahead = false;
};

/// A read or write between 1 to kMaxSlices registered, non-empty slices and one range of a peer's
/// region. The core has checked bounds and rights. The provider splits it to fit the device.
struct Transfer {
  std::span<const Slice> local;
  std::size_t size_bytes = 0;
  Import* region = nullptr;
  std::uint64_t offset_bytes = 0;
  std::optional<std::uint32_t> immediate;  ///< Only for writes, and if LinkLimits::immediates.
};

/// A change to one little-endian word.
struct Atomic {
  enum class Kind : std::uint8_t { kCompareSwap, kFetchAdd };

  Kind kind;
  std::uint64_t operand;       ///< The value to store, or to add.
  std::uint64_t expected = 0;  ///< For kCompareSwap.
};

/// Identifies a post in LinkEvents::on_done(), like the wr_id of verbs.
enum class WorkId : std::uint64_t {};

enum class Posted : std::uint8_t {
  kDone,       ///< Finished: its buffers are free, and a read's is filled. No on_done() follows.
  kPending,    ///< Accepted. on_done() follows, with no further post, unless the link ends.
  kBusy,       ///< Not accepted. on_writable() follows, unless the link ends.
  kWithdrawn,  ///< Not accepted: the peer has withdrawn the region. The link stays usable.
};

struct LinkLimits {
  /// The largest payload of an ordinary frame, in either direction.
  std::size_t frame_payload_bytes = kMinFramePayloadBytes;
  /// If larger: the largest payload that is received straight into its payload_destination().
  std::size_t placed_payload_bytes = 0;
  bool one_sided = false;       ///< The link implements export_region(), read() and the writes.
  bool immediates = false;      ///< Both ends can carry an immediate with a write.
  bool ordered_writes = false;  ///< Writes to the same bytes land in posting order.
  bool batches = false;         ///< The link implements write_batch() and read_batch().
};

/// The calls that a link makes to the core. A provider makes them only from ProviderWorker::poll(),
/// except on_failed() and authenticator(), which it may make from any call. Inside them the core
/// may post to any link, export, import, connect, and destroy a listener. It never closes or
/// destroys a link there.
class LinkEvents {
 public:
  /// Both views are valid only during the call.
  virtual void on_frame(Bytes head, Bytes payload) = 0;
  /// A byte stream may ask where a frame's payload belongs, to save a copy. It fills that memory
  /// and then calls on_frame() with the same head, before any other frame. The memory is valid
  /// until then, or until on_drained(). On null, a frame larger than ordinary must fail the link.
  virtual std::byte* payload_destination(Bytes head, std::size_t payload_bytes) = 0;
  /// Where the payload of a later frame belongs. A byte stream that is filling a
  /// payload_destination() may ask this for each of the next frames in turn, until one has no
  /// answer, and fill all these places with one read. They are valid until its next on_frame(). It
  /// still delivers each frame as above, but does not store again what it has stored already.
  virtual std::optional<std::span<std::byte>> look_ahead(Bytes /*head*/,
                                                         std::size_t /*payload_bytes*/) {
    return std::nullopt;
  }
  virtual void on_immediate(std::uint32_t immediate, std::size_t size_bytes) = 0;
  /// Pending work has finished. Calls may come in any order.
  virtual void on_done(WorkId id) = 0;
  virtual void on_writable() = 0;
  /// The link is broken, or could not be made (kRefused if nothing listens). If the peer closed it,
  /// deliver the earlier frames first. Further posts must return kBusy. The core calls close().
  virtual void on_failed(Error error) = 0;
  /// The last call, after close(). Nothing can touch a buffer of this link's work any more, nor a
  /// region through its exports.
  virtual void on_drained() = 0;
  /// Null unless this end has a pre-shared key. The authenticator outlives the link.
  virtual PskAuthenticator* authenticator() { return nullptr; }

 protected:
  ~LinkEvents() = default;
};

/// A reliable connection. Thread: its worker's. No call blocks, and posts do not allocate or lock.
/// Posts return kBusy until it is established. Frames and immediates arrive in posting order, after
/// all earlier writes are visible, and a read sees all earlier writes. The link does the flow
/// control: it never drops a frame, and it keeps receiving even while it cannot send.
class Link {
 public:
  /// Called after on_drained(), or without it when the worker is being destroyed.
  virtual ~Link() = default;

  /// Called once the first frame has arrived. The sizes must be the same at both ends.
  [[nodiscard]] virtual LinkLimits limits() const = 0;
  /// Such as "192.0.2.1:40312" or "process 812".
  [[nodiscard]] virtual std::string peer_name() const = 0;
  /// This end's IP address and port, if it has one. Called once the first frame has arrived.
  [[nodiscard]] virtual std::optional<os::IpAddress> local_address() const { return std::nullopt; }

  /// True if the link runs the authenticator itself: it is then established only once the peer is
  /// authenticated. If false, the core authenticates the peer in frames.
  [[nodiscard]] virtual bool authenticates() const { return false; }
  /// The core has authenticated the peer. Until then the link should allow it nothing but frames.
  virtual Result<> on_authenticated() { return {}; }

  virtual Posted send(WorkId id, const Frame& frame) = 0;
  virtual Posted write(WorkId /*id*/, const Transfer& /*transfer*/) { return Posted::kBusy; }
  virtual Posted read(WorkId /*id*/, const Transfer& /*transfer*/) { return Posted::kBusy; }
  /// Stores the 8 bytes of `word` atomically, in their order in memory. The address is aligned.
  virtual Posted write_word(WorkId /*id*/, Import& /*region*/, std::uint64_t /*offset_bytes*/,
                            std::uint64_t /*word*/) {
    return Posted::kBusy;
  }
  /// These two copy each range, in any order, and never return kPending. All lie in `region`, so
  /// BatchRange::region is not used. The slices are registered and not empty.
  virtual Posted write_batch(Import& /*region*/, std::span<const BatchRange> /*ranges*/) {
    return Posted::kBusy;
  }
  virtual Posted read_batch(Import& /*region*/, std::span<const BatchRange> /*ranges*/) {
    return Posted::kBusy;
  }
  /// Changes a word of a region that takes_atomics, after all earlier writes and before all later
  /// work. It sets `old_value`, which stays valid until on_drained(), when the work has finished.
  virtual Posted atomic(WorkId /*id*/, Import& /*region*/, std::uint64_t /*offset_bytes*/,
                        const Atomic& /*change*/, std::uint64_t& /*old_value*/) {
    return Posted::kBusy;
  }
  /// For a peer that cannot do it itself: changes an aligned word of one of our own regions that
  /// needs_device_atomics, and returns the old value. This call alone waits for the device.
  virtual Result<std::uint64_t> apply_atomic(Registration& /*region*/,
                                             std::uint64_t /*offset_bytes*/,
                                             const Atomic& /*change*/) {
    return tl::unexpected(
        Error{Errc::kUnsupported, "this provider has no device that does atomics"});
  }

  /// Gives the peer direct access, or returns null if it cannot. The core sends the rkey in the
  /// next frame. It never calls this during or after that registration's revoke().
  virtual std::unique_ptr<Export> export_region(Registration& /*region*/) { return nullptr; }
  /// All arguments come from the peer, unchecked. A null value makes the core use frames instead.
  virtual Result<std::unique_ptr<Import>> import_region(Bytes /*rkey*/,
                                                        std::uint64_t /*size_bytes*/,
                                                        Access /*access*/) {
    return std::unique_ptr<Import>();
  }

  /// The buffers of pending work may have been freed. From now on the CPU must not touch them, not
  /// even in close(), which follows. A device must not be given the frames that wait for submit().
  /// The core may call this from inside any LinkEvents call.
  virtual void drop_work() {}

  /// Ends the link at once; unsent work may be lost. The only event after this is on_drained(),
  /// which must come even if the peer is gone. The core holds no Import when it calls this.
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
  [[nodiscard]] virtual ProviderAddress address() const = 0;

  /// Set by the core. Call it when descriptors have run out; true means that some will be freed.
  std::function<bool()> reclaim_descriptors;
};

using OnIncoming = std::function<void(std::unique_ptr<Incoming>)>;

/// Polls a set of links and listeners, and outlives them. Thread: one at a time.
class ProviderWorker {
 public:
  virtual ~ProviderWorker() = default;

  /// Call `on_incoming` from poll(). The core adopts nothing until poll() has returned.
  virtual Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& address,
                                                           OnIncoming on_incoming) = 0;
  /// `source` is the address to connect from. If its port is 0, any port will do.
  virtual Result<std::unique_ptr<Link>> connect(const ProviderAddress& address,
                                                const std::optional<os::IpAddress>& source,
                                                LinkEvents& events) = 0;
  virtual Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                              LinkEvents& events) = 0;

  /// Sends all that was posted since the last call, with one doorbell a link. Cheap when idle.
  virtual void submit() = 0;
  /// Handles a bounded batch of events, and returns whether there were any. Its cost does not grow
  /// with idle links. A caller that never arms or sleeps still gets every event.
  virtual bool poll() = 0;
  /// Called after submit(). Returns false if poll() has work now; otherwise fd() becomes readable
  /// when it has. The next poll() handles and clears whatever can have made fd() readable.
  virtual bool arm() = 0;
  [[nodiscard]] virtual int fd() const = 0;
  /// Returns fd() as an epoll set, if it is one and poll() ignores members with a null token. The
  /// core then adds its own descriptors to it, because each nested set makes a wake-up slower.
  [[nodiscard]] virtual const os::Epoll* shared_epoll() const { return nullptr; }

  /// The clock of the core's deadlines. A simulation overrides it.
  [[nodiscard]] virtual TimePoint now() const { return os::coarse_now(); }

  Counters counters;
  /// Set by the core: the CPU that will poll this worker, if known while another thread sets it up.
  std::optional<unsigned> cpu;
};

/// Thread: any. It outlives its workers and registrations. In a child of fork(), the core neither
/// calls nor destroys anything that the parent's provider made.
class ProviderDomain {
 public:
  virtual ~ProviderDomain() = default;
  virtual Result<std::unique_ptr<ProviderWorker>> create_worker() = 0;
  /// May block. `options.fd` stays open as long as the registration. The memory may be read-only.
  virtual Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory,
                                                                const RegionOptions& options) = 0;
  /// Whether memory for peers should be allocated with a file descriptor.
  [[nodiscard]] virtual bool shares_descriptors() const { return false; }
  /// See Domain::exposes_memory().
  [[nodiscard]] virtual bool exposes_memory() const { return false; }
};

struct Diagnosis {
  std::vector<std::string> findings;  ///< Versions, devices, ports: a line each.
  std::optional<Error> problem;       ///< Why it cannot work here, and the remedy.
};

/// A provider's entry points. Both may block.
struct Provider {
  /// `near` has the addresses of the host that the user named, if any. It may be local or a peer.
  Result<std::unique_ptr<ProviderDomain>> (*open)(std::span<const os::IpAddress> near,
                                                  const DomainOptions& options);
  Diagnosis (*diagnose)();
};

/// A plug-in exports `extern "C" const Provider farblock_provider_v2`. Raise the number in each
/// release that changes this file: a program that outlives an upgrade finds the new plug-ins.
inline constexpr const char* kProviderSymbol = "farblock_provider_v2";

extern const Provider shm_provider;
extern const Provider tcp_provider;

}  // namespace farblock::fabric
