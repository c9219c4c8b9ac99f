// The fabric: connections, messages and one-sided operations, the same over shm, tcp, rdma and ucx.
// docs/fabric.md says what each completion proves.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "farblock/result.h"

namespace farblock::fabric {

namespace detail {
class ConnectionState;
class KeptMessage;
class WorkerState;
struct ListenerState;
struct RequestState;
}  // namespace detail

class Endpoint;
class Worker;

inline constexpr std::uint16_t kDefaultPort = 7420;
inline constexpr std::size_t kMaxPrivateDataBytes = 1024;
/// The limit on an active message's header.
inline constexpr std::size_t kMaxHeaderBytes = 256;
/// The limit on the size of one operation.
inline constexpr std::size_t kMaxTransferBytes = std::size_t{1} << 40;
/// The limit on the ranges of one batch.
inline constexpr std::size_t kMaxBatchRanges = 65536;

enum class Operation : std::uint8_t {
  kSend,
  kReceive,
  kWrite,  ///< A batch of writes too.
  kRead,   ///< A batch of reads too.
  kAtomicWrite,
  kFlush,
  kCompareSwap,
  kFetchAdd,
};

/// How to post an operation.
struct Post {
  std::uint64_t context = 0;  ///< Comes back in its completion.
  bool silent = false;        ///< Report only a failure.
  bool fence = false;         ///< Start only when all earlier operations have taken effect.
};

struct Completion {
  Operation operation;
  Errc status;
  std::uint64_t context;
  std::size_t size_bytes;  ///< For a receive: the message's whole length, even if truncated.
  std::uint64_t tag;       ///< For a tagged receive: the sender's tag.
  /// For a compare-and-swap or fetch-and-add that succeeded: what the word held before it.
  std::uint64_t old_value = 0;
};

/// One part of a batch: a range of our registered memory, and one as long in a peer's region.
struct BatchRange {
  Slice local{};
  const RemoteRegion* region = nullptr;
  std::uint64_t offset_bytes = 0;
};

/// An active message. One that is neither accepted nor kept is dropped when Handler::on_message
/// returns. On `shm` the views that the handler gets lie in memory that the peer can still write:
/// copy first, then check the copy.
class Message {
 public:
  /// Copying a message keeps it, as keep() does.
  Message(const Message& other);
  Message& operator=(const Message& other);
  ~Message() = default;

  /// Returns a copy that owns its header and inline payload, to read or accept after the handler
  /// has returned. The message is dropped with its last copy, on any thread. Until then a larger
  /// payload stays with the sender, whose send waits. This allocates.
  [[nodiscard]] Message keep() const { return *this; }

  [[nodiscard]] std::span<const std::byte> header() const { return header_; }
  [[nodiscard]] std::size_t payload_bytes() const { return payload_bytes_; }
  /// Whether the payload came with the header. Up to Limits::inline_bytes it always does.
  [[nodiscard]] bool is_inline() const { return payload_.size() == payload_bytes_; }
  /// Empty unless is_inline().
  [[nodiscard]] std::span<const std::byte> payload() const { return payload_; }

  /// Receives the payload into `buffer`, which is borrowed until a kReceive completion. This takes
  /// none of the endpoint's slots. Thread: the worker's.
  /// Errors: kInvalidArgument if it is too small or this is a second call; kDisconnected.
  Errc accept(Slices buffer, std::uint64_t context = 0);

 private:
  friend struct detail::Internals;
  Message(std::span<const std::byte> head, std::span<const std::byte> body, std::size_t body_bytes,
          void* arrival)
      : header_(head), payload_(body), payload_bytes_(body_bytes), arrival_(arrival) {}

  std::span<const std::byte> header_;
  std::span<const std::byte> payload_;
  std::size_t payload_bytes_ = 0;
  void* arrival_ = nullptr;
  mutable std::shared_ptr<detail::KeptMessage> kept_;
};

/// Receives an endpoint's events, only from Worker::poll(). A handler may post, connect, accept and
/// close, but must not poll or destroy its worker. It must outlive its endpoints.
class Handler {
 public:
  virtual ~Handler() = default;
  /// Called before any message is delivered.
  virtual void on_connected(Endpoint& /*endpoint*/) {}
  virtual void on_completion(Endpoint& /*endpoint*/, const Completion& /*completion*/) {}
  virtual void on_message(Endpoint& /*endpoint*/, Message& /*message*/) {}
  /// A peer's write with an immediate has arrived, and its data is visible.
  virtual void on_immediate(Endpoint& /*endpoint*/, std::uint32_t /*immediate*/,
                            std::size_t /*size_bytes*/) {}
  /// The connection failed or could not be made. Called at most once, and not for either side's
  /// close(). Failed completions follow when their buffers are safe, which can be much later.
  virtual void on_error(Endpoint& /*endpoint*/, const Error& /*error*/) {}
  /// The last call. Every operation has ended, and the peer can touch no region through this
  /// endpoint, which is destroyed on return. After the peer's close(), it is delayed until the
  /// messages that have arrived are received, or until close(), abort() or the timeout.
  virtual void on_closed(Endpoint& /*endpoint*/) {}
};

struct EndpointOptions {
  /// At most kMaxPrivateDataBytes, for the peer's peer_data(). Copied by the call.
  std::span<const std::byte> private_data{};
  /// Slots for unfinished operations, and as many again for receives. A post with no slot is
  /// refused.
  std::uint32_t depth = 256;
  /// The connection fails when its oldest operation, or a graceful close, has waited this long.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  /// If not zero: a quiet peer is probed, and the connection fails when it has been silent for this
  /// long. The peer's worker must be polled to answer.
  std::chrono::milliseconds keep_alive{0};
  /// How many bytes of the peer's messages may wait here for a receive, and how many of its active
  /// messages may be kept. Beyond that, its sends wait.
  std::uint32_t unexpected_bytes = 256 * 1024;
  /// If true, an operation on a withdrawn region also ends the connection, so that nothing succeeds
  /// after any failure. It applies to both ends if either sets it.
  bool end_on_any_failure = false;
};

struct ConnectOptions {
  EndpointOptions endpoint{};
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
  /// The local address to connect from: IP, IP:PORT or [IPV6]:PORT. `shm` has no use for it.
  std::string source{};
  std::uint64_t client_id = 0;  ///< Any number. The listener can read it.
  /// Both sides prove that they hold it, before all else; on `tcp` the connection is then
  /// encrypted. If only one side has a key, or they differ, on_error() gets kAccessDenied.
  std::optional<Key> key{};
};

/// What an endpoint's provider and peer allow. Known once it is connected.
struct Limits {
  /// Messages up to this size, at least 4 KiB, travel with their header.
  std::size_t inline_bytes = 0;
  /// Reads and writes need no work from the owner's thread, after a region's first use.
  bool one_sided = false;
};

/// One connection. Its worker owns it, from connect() or accept() until on_closed() returns.
///
/// Thread: its worker's. No call blocks. Posts leave at the next Worker::submit() or poll(), and
///   may be made before the connection is.
/// Ownership: slices are borrowed until the operation completes, or a later one that is ordered
///   with it; all else is copied.
/// Completion: a post that returns kOk completes exactly once; any other does not start. Reads,
/// writes, flushes and inline sends complete in posting order. Larger sends and all receives
/// complete when matched. A failure ends the connection, and nothing later succeeds. The exception
/// is an operation on a withdrawn region: besides itself, it fails only a later flush, atomic write
/// or read whose success would imply its own.
class Endpoint {
 public:
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  /// Sends a message to the peer's oldest receive().
  Errc send(Slices data, Post post = {});
  /// A longer message is truncated and completes with kTruncated; the connection stays open.
  Errc receive(Slices buffer, std::uint64_t context = 0);

  /// Sends a message to the peer's oldest receive_tagged() that matches.
  Errc send_tagged(std::uint64_t tag, Slices data, Post post = {});
  /// Matches a message whose tag equals `tag` in the bits that are set in `mask`.
  Errc receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer,
                      std::uint64_t context = 0);
  /// Ends the unmatched receives that have this context, with kCancelled. Errors: kNotFound.
  Errc cancel_receive(std::uint64_t context);

  /// Sends to the peer's Handler::on_message. It succeeds even if the peer drops the payload.
  Errc send_active(std::span<const std::byte> header, Slices payload = {}, Post post = {}) {
    return post_active(header, payload, post);
  }

  Errc write(Slices source, const RemoteRegion& region, std::uint64_t offset_bytes,
             Post post = {}) {
    return post_write(source, region, offset_bytes, post);
  }
  Errc write_with_immediate(Slices source, const RemoteRegion& region, std::uint64_t offset_bytes,
                            std::uint32_t immediate, Post post = {});
  Errc read(Slices destination, const RemoteRegion& region, std::uint64_t offset_bytes,
            Post post = {}) {
    return post_read(destination, region, offset_bytes, post);
  }

  /// A batch moves up to kMaxBatchRanges ranges, of any regions, as one write or read: it takes one
  /// slot, and has one completion, with the total size. If one range is wrong, none starts. The
  /// ranges move in any order. The list and its descriptors are copied by the call.
  Errc write_batch(std::span<const BatchRange> ranges, Post post = {});
  Errc read_batch(std::span<const BatchRange> ranges, Post post = {});

  /// Stores `value`, little-endian, all at once at an 8-byte-aligned address. Always a fence.
  Errc atomic_write(std::uint64_t value, const RemoteRegion& region, std::uint64_t offset_bytes,
                    Post post = {});
  /// These two change a little-endian, 8-byte-aligned word of a region that allows reads and
  /// writes, atomically among all its peers. Completion::old_value is what it held. Errors:
  /// kUnsupported if the peer's farblock is too old.
  Errc compare_swap(const RemoteRegion& region, std::uint64_t offset_bytes, std::uint64_t expected,
                    std::uint64_t desired, Post post = {});
  Errc fetch_add(const RemoteRegion& region, std::uint64_t offset_bytes, std::uint64_t addend,
                 Post post = {});
  /// The same with no completion, where the processor can do it at once, as on `shm`. They return
  /// the old value. If they return nothing, nothing has happened: post it, which also gives any
  /// cause. As after a post, the owner cannot withdraw the region until the next submit or poll.
  [[nodiscard]] std::optional<std::uint64_t> try_compare_swap(const RemoteRegion& region,
                                                              std::uint64_t offset_bytes,
                                                              std::uint64_t expected,
                                                              std::uint64_t desired);
  [[nodiscard]] std::optional<std::uint64_t> try_fetch_add(const RemoteRegion& region,
                                                           std::uint64_t offset_bytes,
                                                           std::uint64_t addend);

  /// Completes when all earlier writes are visible at the owner.
  Errc flush(Post post = {});
  /// Like flush(), and also waits until the owner has synced this range to stable storage.
  /// Errors: kUnsupported if the region is not persistent.
  Errc flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                        std::uint64_t size_bytes, Post post = {});

  /// A region's first use asks its owner for the remote key, which is then cached until the region
  /// is withdrawn. This call asks ahead of time.
  Errc prepare(const RemoteRegion& region);

  /// On `shm`, a pointer into a prepared region, for a system call that moves the data itself. Null
  /// wherever that is not possible: use read() or write(), which also give any cause. The access
  /// has no order with posted operations. Until give_back() the owner cannot withdraw the region,
  /// and on_closed() waits. Start no I/O on it that can outlive this process, such as O_DIRECT.
  [[nodiscard]] std::byte* borrow(const RemoteRegion& region, std::uint64_t offset_bytes,
                                  std::size_t size_bytes, Access access);
  /// Call it once for each borrow() that succeeded. Errors: kIo if the owner shrank the memory.
  Errc give_back(const RemoteRegion& region);

  /// Refuses further posts, lets the accepted sends, reads, writes and flushes finish, and closes.
  void close();
  /// Ends the connection at once, even during a connect or close. Operations end with kCancelled.
  void abort();

  /// posted() counts the accepted posts, except receives. The buffers of the first finished() of
  /// them are free, whether they were silent or not.
  [[nodiscard]] std::uint64_t posted() const;
  [[nodiscard]] std::uint64_t finished() const;

  [[nodiscard]] bool connected() const;
  [[nodiscard]] Limits limits() const;
  [[nodiscard]] std::span<const std::byte> peer_data() const;
  /// Differs for each Domain of the peer's, so it changes when the peer restarts.
  [[nodiscard]] std::uint64_t peer_instance() const;
  [[nodiscard]] std::uint64_t client_id() const;
  [[nodiscard]] const std::string& peer_address() const;
  /// Our end, such as "192.0.2.1:40312", once it is connected. Empty where it has no IP address.
  [[nodiscard]] const std::string& local_address() const;
  /// Request::key_name() of the request that was accepted. Empty on a client.
  [[nodiscard]] const std::string& key_name() const;
  [[nodiscard]] Worker& worker() const;

  void set_handler(Handler& handler);
  void* user_data = nullptr;

 private:
  friend class detail::ConnectionState;
  Endpoint() = default;
  ~Endpoint() = default;

  // The busiest calls take their list in registers, which a Slices does not fit.
  Errc post_active(std::span<const std::byte> header, std::span<const Slice> payload, Post post);
  Errc post_write(std::span<const Slice> source, const RemoteRegion& region,
                  std::uint64_t offset_bytes, Post post);
  Errc post_read(std::span<const Slice> destination, const RemoteRegion& region,
                 std::uint64_t offset_bytes, Post post);
};

/// A peer that asks to connect. Answer now or later, on the thread of worker(). It is rejected when
/// it is dropped, its deadline passes or its listener closes.
class Request {
 public:
  Request(Request&&) noexcept = default;
  Request& operator=(Request&& other) noexcept;
  ~Request();

  [[nodiscard]] std::span<const std::byte> private_data() const;
  [[nodiscard]] std::uint64_t client_id() const;
  [[nodiscard]] const std::string& peer_address() const;
  /// The local address that the peer has reached; see Endpoint::local_address().
  [[nodiscard]] const std::string& local_address() const;
  /// The key that the peer has proved to hold, and the listener's name for it. Both are empty if
  /// the listener asks for none.
  [[nodiscard]] const std::optional<Key>& key() const;
  [[nodiscard]] const std::string& key_name() const;
  [[nodiscard]] Worker& worker() const;

  /// Errors: kDisconnected if it has been answered or the peer has left; kInvalidArgument.
  Result<Endpoint*> accept(Handler& handler, const EndpointOptions& options = {});
  /// The peer's on_error() gets `code`, and a message that ends in `reason`.
  void reject(std::string_view reason, Errc code = Errc::kRefused);

 private:
  friend struct detail::Internals;
  Request() = default;
  std::shared_ptr<detail::RequestState> state_;
};

struct ListenOptions {
  /// Called from the poll() of the worker that has the connection.
  std::function<void(Request)> on_request{};
  /// Picks that worker, of the same domain, for each new connection. If empty, the listener's own.
  std::function<Worker&()> place{};
  /// The time for the peer to finish the handshake and for its Request to be answered.
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
  /// The keys that a peer must prove before it makes a Request. Keep a copy to replace them later.
  KeyRing keys{};
  /// How many connections may be in their handshake. One more ends the oldest of them.
  std::uint32_t max_unauthenticated = 256;
  /// The permissions of an `shm` socket file. The group is a name, a number, or empty for our own.
  std::uint32_t socket_mode = 0600;
  std::string socket_group{};
  /// Optional, for counting. Called like `on_request` when a connection ends before its Request:
  /// kAccessDenied for a missing or wrong key, kTimedOut, kNoResources past the limit, kProtocol or
  /// kDisconnected. The domain's log has the details.
  std::function<void(Errc)> on_turned_away{};
};

/// Listens until it is destroyed. Thread: its worker's.
class Listener {
 public:
  Listener(Listener&&) noexcept = default;
  Listener& operator=(Listener&& other) noexcept;
  ~Listener();

  /// The address to pass to connect(), with the port that was chosen if 0 was asked for.
  [[nodiscard]] const std::string& address() const;

 private:
  friend struct detail::Internals;
  Listener() = default;
  std::shared_ptr<detail::ListenerState> state_;
};

/// Totals of one worker since it was made.
struct Counters {
  std::uint64_t work_requests = 0;  ///< Frames, reads and writes given to the device or socket.
  std::uint64_t doorbells = 0;      ///< Calls that submitted work requests.
  std::uint64_t signalled = 0;      ///< Send-side completions asked of an RDMA device.
  std::uint64_t writes = 0;         ///< Of the work requests, one-sided writes.
  std::uint64_t reads = 0;          ///< Of the work requests, one-sided reads.
  std::uint64_t copied_bytes = 0;   ///< Payload that the fabric copied with the processor.
};

/// Drives any number of endpoints and listeners. Thread: one at a time, except for post(). A
/// thread that calls it or its endpoints while another is in such a call aborts the program.
class Worker {
 public:
  static Result<std::unique_ptr<Worker>> create(const Domain& domain);
  /// Aborts its endpoints, without calling their handlers, and waits a moment for them to drain.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// `address`: tcp://HOST[:PORT], rdma://…, ucx://… or shm:SOCKET. May block to look up a name.
  Result<Listener> listen(std::string_view address, ListenOptions options);
  /// Listens at an address that the provider chooses. Pass the listener's address(), which is
  /// opaque text, to peers by any means.
  Result<Listener> listen(ListenOptions options);

  /// Starts to connect, and never blocks. on_connected() or on_error() follows.
  /// Errors: kInvalidArgument only.
  Result<Endpoint*> connect(std::string_view address, Handler& handler,
                            const ConnectOptions& options = {});

  /// As Endpoint::receive_tagged(), for a message from any of its endpoints, present or future,
  /// that has no matching receive of its own. That endpoint's handler gets the completion. It takes
  /// none of their slots, and outlasts them. Errors: kInvalidArgument; kQueueFull if 32768 are
  /// unmatched.
  Errc receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer,
                      std::uint64_t context = 0);
  /// Cancels the worker's unmatched receives that have this context. Their buffers are free at
  /// once, and no completion follows. Errors: kNotFound.
  Errc cancel_receive(std::uint64_t context);

  /// Sends all that was posted, together.
  void submit();
  /// Submits, calls handlers for what has arrived, and submits again. True if anything happened.
  bool poll();
  /// Polls until something happens, sleeping when idle. False if `timeout` passed first.
  bool wait(std::chrono::nanoseconds timeout);

  /// For your own epoll loop: poll() until it gives false; then, if arm() gives true, sleep until
  /// fd() is readable.
  [[nodiscard]] int fd() const;
  [[nodiscard]] bool arm();

  /// Any thread: runs `task` from the worker's poll(), and wakes it for that.
  void post(std::function<void()> task);

  [[nodiscard]] const Domain& domain() const;
  [[nodiscard]] Counters counters() const;

 private:
  friend struct detail::Internals;
  Worker();
  std::unique_ptr<detail::WorkerState> state_;
};

}  // namespace farblock::fabric
