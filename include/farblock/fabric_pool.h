// Pools for programs with many threads: of workers, and of registered buffers.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/fabric.h"

namespace farblock::fabric {

namespace detail {
class PoolThread;
class PoolConnection;
class PoolInbox;
class PoolListenerState;
class PoolServerState;
class PoolState;
class BufferPoolState;
struct CopiedSend;
struct PoolArrival;
}  // namespace detail

/// The limit on a connection's unsent copies; see SharedEndpoint::send_active_copy().
inline constexpr std::size_t kMaxUnsentCopyBytes = std::size_t{16} << 20;

/// An operation of a SharedEndpoint. It cannot move, because it is its own entry in the worker's
/// queue, so starting it takes no lock, and only a batch allocates. Destroy it before its endpoint.
/// Thread: one at a time.
class [[nodiscard]] Pending {
 public:
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  /// Cancels, and waits: afterwards the operation's buffers are free, unless it is silent.
  ~Pending();

  /// Blocks until it has ended. A post that the endpoint refused ends with that code.
  Completion wait();
  /// Whether it has ended within `timeout`, which may be zero.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout);
  /// Ends a receive that is still unmatched, with kCancelled. Others end by the endpoint's timeout.
  void cancel();

 private:
  friend class SharedEndpoint;
  friend class PoolMessage;
  friend class detail::PoolThread;
  friend class detail::PoolConnection;
  friend struct detail::CopiedSend;

  struct Arguments {
    Errc (*post)(Endpoint&, Slices, const Arguments&, Post how);
    Operation operation;
    RemoteRegion region;
    std::uint64_t offset_bytes;
    std::uint64_t value;
    std::uint64_t expected;
    std::uint64_t mask;
    std::span<const std::byte> header;
    bool tagged;
    bool accepts;  // A receive of an active message's payload, which needs no slot.
    std::span<const BatchRange> ranges;
    detail::CopiedSend* copy;  // If set, it holds this call, which nobody waits for.
  };

  Pending(detail::PoolConnection& connection, std::span<const Slice> data, Post how,
          const Arguments& arguments);
  Pending(detail::PoolConnection& connection, const Completion& ended);
  void keep_ranges();
  void finish(const Completion& completion);
  void refuse(Errc code);

  detail::PoolConnection& connection_;
  Arguments arguments_;
  Post how_;
  const void* thread_;
  std::array<Slice, kMaxSlices> slices_;
  std::size_t slice_count_ = 0;
  std::vector<BatchRange> ranges_;
  std::vector<RemoteRegion> regions_;
  std::uint64_t refusals_before_ = 0;
  Pending* next_ = nullptr;
  Completion completion_{};
  std::atomic<std::uint32_t> state_{0};
};

/// A connection of a WorkerPool. Thread: any number at once. Its calls are those of Endpoint, and
/// take effect in the order that they were made. A call that finds no free slot waits for one. All
/// threads share one cache of remote keys. The peer's active messages and immediates go to its
/// PoolHandler, and are dropped if it has none.
///
/// A silent call ends as soon as the worker has taken it, so its Pending need not be kept. Its
/// buffers stay borrowed until a later call frees them, as on an Endpoint. If it fails, each
/// thread's next flush fails, and so do that thread's atomic writes, compare-and-swaps and
/// fetch-and-adds before that flush, which change nothing. A failed silent read also fails each
/// thread's next read, unless that thread flushes first. A batch counts as one read or write.
class SharedEndpoint {
 public:
  SharedEndpoint(SharedEndpoint&&) noexcept;
  SharedEndpoint& operator=(SharedEndpoint&&) noexcept;
  /// Closes, and waits for the end, and for PoolHandler::on_closed(). One from share() does
  /// neither.
  ~SharedEndpoint();

  /// Another handle to this connection, to keep for as long as you like. It neither holds the
  /// connection open nor closes it. After the end, its operations end with kDisconnected.
  [[nodiscard]] SharedEndpoint share() const;

  Pending send(Slices data, Post post = {}) const;
  /// Messages that came before the peer's close() can still be received after it.
  Pending receive(Slices buffer) const;
  Pending send_tagged(std::uint64_t tag, Slices data, Post post = {}) const;
  Pending receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer) const;
  /// `header` is borrowed too.
  Pending send_active(std::span<const std::byte> header, Slices payload = {}, Post post = {}) const;
  /// Sends a copy, and never waits: the usual way for a handler to answer. The copy is sent unless
  /// the connection fails or the peer closes; our own close() waits for it. While more than
  /// kMaxUnsentCopyBytes are unsent, the connection's handler gets no messages.
  /// Errors: kQueueFull while that is so, but never in that handler; kInvalidArgument;
  ///   kNoResources; kDisconnected.
  Errc send_active_copy(std::span<const std::byte> header, Slices payload = {}) const;
  Pending write(Slices source, const RemoteRegion& region, std::uint64_t offset_bytes,
                Post post = {}) const;
  Pending write_with_immediate(Slices source, const RemoteRegion& region,
                               std::uint64_t offset_bytes, std::uint32_t immediate,
                               Post post = {}) const;
  Pending read(Slices destination, const RemoteRegion& region, std::uint64_t offset_bytes,
               Post post = {}) const;
  /// The list and its descriptors are copied by the call.
  Pending write_batch(std::span<const BatchRange> ranges, Post post = {}) const;
  Pending read_batch(std::span<const BatchRange> ranges, Post post = {}) const;
  Pending atomic_write(std::uint64_t value, const RemoteRegion& region, std::uint64_t offset_bytes,
                       Post post = {}) const;
  Pending compare_swap(const RemoteRegion& region, std::uint64_t offset_bytes,
                       std::uint64_t expected, std::uint64_t desired, Post post = {}) const;
  Pending fetch_add(const RemoteRegion& region, std::uint64_t offset_bytes, std::uint64_t addend,
                    Post post = {}) const;
  Pending flush(Post post = {}) const;
  Pending flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                           std::uint64_t size_bytes, Post post = {}) const;

  /// Like those of Endpoint. Calls that still wait for a slot may end with kDisconnected. From
  /// then on a handler gets only on_closed().
  void close() const;
  void abort() const;

  /// Why the connection failed, if it has.
  [[nodiscard]] std::optional<Error> error() const;
  [[nodiscard]] std::span<const std::byte> peer_data() const;
  [[nodiscard]] std::uint64_t peer_instance() const;
  [[nodiscard]] std::uint64_t client_id() const;
  [[nodiscard]] const std::string& peer_address() const;
  [[nodiscard]] const std::string& local_address() const;
  [[nodiscard]] const std::string& key_name() const;

 private:
  friend class PoolMessage;
  friend class detail::PoolConnection;
  explicit SharedEndpoint(std::shared_ptr<detail::PoolConnection> connection);
  [[nodiscard]] detail::PoolConnection& connection() const;
  std::shared_ptr<detail::PoolConnection> connection_;
};

/// An active message of a pool's connection. It owns its bytes, so to keep it, move it anywhere.
/// While more than EndpointOptions::unexpected_bytes are kept, the peer's next active messages and
/// immediates wait. Thread: any one at a time.
class PoolMessage {
 public:
  PoolMessage(PoolMessage&&) noexcept;
  PoolMessage& operator=(PoolMessage&&) noexcept;
  /// Declines a payload that is still with the sender, whose send then succeeds.
  ~PoolMessage();

  [[nodiscard]] std::span<const std::byte> header() const;
  [[nodiscard]] std::size_t payload_bytes() const;
  /// Whether the payload is here: it came inline, or is within PoolHandler::fetch_limit_bytes.
  [[nodiscard]] bool has_payload() const { return payload().size() == payload_bytes(); }
  /// Empty unless has_payload().
  [[nodiscard]] std::span<const std::byte> payload() const;

  /// Receives the payload, of any size, into `buffer`.
  /// Ends with: kInvalidArgument if that is too small or this is a second call; kDisconnected.
  Pending accept(Slices buffer);

  /// The connection that it came from, as from SharedEndpoint::share().
  [[nodiscard]] const SharedEndpoint& endpoint() const { return endpoint_; }

 private:
  friend class detail::PoolInbox;
  PoolMessage(SharedEndpoint from, std::unique_ptr<detail::PoolArrival> arrival);
  SharedEndpoint endpoint_;
  std::unique_ptr<detail::PoolArrival> arrival_;
};

/// Receives the events of a pool's connection, in order and one at a time, on the pool thread that
/// has the connection. Make one for each connection, and its members need no lock. One that serves
/// several is called from several threads at once. The pool lets go of it after on_closed().
///
/// A handler may make any call of this header, wait for any Pending, and destroy any endpoint,
/// listener, server or pool. While it waits, its thread goes on moving data, but calls no other
/// handler. So it must not wait for what only a handler of that thread can do, and destructors that
/// it runs wait for no handler. An exception ends its connection, with kCancelled.
class PoolHandler {
 public:
  virtual ~PoolHandler() = default;
  // `endpoint` is valid until on_closed() has returned; see SharedEndpoint::share().

  /// The first call. A connection that could not be made gets none at all.
  virtual void on_connected(const SharedEndpoint& /*endpoint*/) {}
  virtual void on_message(const SharedEndpoint& /*endpoint*/, PoolMessage /*message*/) {}
  /// A peer's write with an immediate has arrived, and its data is visible.
  virtual void on_immediate(const SharedEndpoint& /*endpoint*/, std::uint32_t /*immediate*/,
                            std::size_t /*size_bytes*/) {}
  /// The last call. Every operation has ended, and the peer can touch no region through this
  /// connection. SharedEndpoint::error() is empty if either side closed it.
  virtual void on_closed(const SharedEndpoint& /*endpoint*/) {}

  // These two are read once, before the connection is made.

  /// The pool fetches a payload of up to this size before it calls on_message().
  std::size_t fetch_limit_bytes = std::size_t{1} << 20;
  /// If not empty, the peer gets this in place of EndpointOptions::private_data.
  std::vector<std::byte> private_data{};
};

/// Listens until it is destroyed. Thread: any number at once.
class PoolListener {
 public:
  PoolListener(PoolListener&&) noexcept;
  PoolListener& operator=(PoolListener&&) noexcept;
  ~PoolListener();

  [[nodiscard]] const std::string& address() const;
  /// Blocks for the next peer. One that is left waiting for 5 s is rejected.
  /// Errors: kTimedOut; kInvalidArgument.
  [[nodiscard]] Result<SharedEndpoint> accept(std::chrono::nanoseconds timeout,
                                              const EndpointOptions& options = {}) const;
  /// The same, with a handler that gets all of the peer's active messages and immediates.
  [[nodiscard]] Result<SharedEndpoint> accept_with_handler(
      std::chrono::nanoseconds timeout, const std::shared_ptr<PoolHandler>& handler,
      const EndpointOptions& options = {}) const;

 private:
  friend class WorkerPool;
  explicit PoolListener(std::unique_ptr<detail::PoolListenerState> state);
  std::unique_ptr<detail::PoolListenerState> state_;
};

struct ServeOptions {
  /// Gives a new peer's handler, or an error, whose code and message that peer gets. It runs like a
  /// handler, on the thread that will have the connection, so on several threads at once.
  std::function<Result<std::shared_ptr<PoolHandler>>(const Request&)> on_request{};
  /// For every connection. The private data is copied by WorkerPool::serve().
  EndpointOptions endpoint{};
  KeyRing keys{};
};

/// Accepts peers by itself, and owns their connections. Thread: any number at once.
class PoolServer {
 public:
  PoolServer(PoolServer&&) noexcept;
  PoolServer& operator=(PoolServer&&) noexcept;
  /// Stops listening, closes its connections, and waits for their ends and their handlers'.
  ~PoolServer();

  [[nodiscard]] const std::string& address() const;

 private:
  friend class WorkerPool;
  explicit PoolServer(std::unique_ptr<detail::PoolServerState> state);
  std::unique_ptr<detail::PoolServerState> state_;
};

struct WorkerPoolOptions {
  std::size_t workers = 1;
  /// If not empty: one pinned worker for each, in place of `workers`.
  std::vector<unsigned> cpus{};
};

/// Workers on threads of their own, which take new connections in turn and sleep when idle. They
/// live until the pool and all that came from it are gone. Thread: any number at once.
class WorkerPool {
 public:
  WorkerPool(const WorkerPool&) = default;  // In place of a move too, so that none is ever empty.
  WorkerPool& operator=(const WorkerPool&) = default;
  ~WorkerPool() = default;

  static Result<WorkerPool> create(const Domain& domain, const WorkerPoolOptions& options = {});

  /// Blocks until the connection is made, or has failed.
  [[nodiscard]] Result<SharedEndpoint> connect(std::string_view address,
                                               const ConnectOptions& options = {}) const;
  /// The same, with a handler that gets all of the peer's active messages and immediates. Its first
  /// calls may come before this returns.
  [[nodiscard]] Result<SharedEndpoint> connect_with_handler(
      std::string_view address, const std::shared_ptr<PoolHandler>& handler,
      const ConnectOptions& options = {}) const;
  /// If `address` is empty, the provider picks one.
  [[nodiscard]] Result<PoolListener> listen(std::string_view address,
                                            const KeyRing& keys = {}) const;
  /// Listens likewise, and serves every peer on the pool's threads, with no thread of yours.
  [[nodiscard]] Result<PoolServer> serve(std::string_view address, ServeOptions options) const;

 private:
  WorkerPool() = default;
  std::shared_ptr<detail::PoolState> state_;
};

/// Buffers of one size in one region, which is registered once. A buffer's index fits in an
/// operation's context. Thread: any number at once; only create() allocates or locks.
class BufferPool {
 public:
  /// Buffers start on a cache line; on a page if their size is a multiple of that.
  static Result<BufferPool> create(const Domain& domain, std::uint64_t count,
                                   std::size_t buffer_bytes, Access access = Access::kLocal);
  BufferPool(BufferPool&&) noexcept;
  BufferPool& operator=(BufferPool&&) noexcept;
  ~BufferPool();

  /// Returns the index of a free buffer, if there is one. The last given back is taken first.
  [[nodiscard]] std::optional<std::uint32_t> take() const;
  /// A buffer that an operation still uses becomes free when that has ended.
  /// Errors: kInvalidArgument if that buffer has not been taken.
  Errc give_back(std::uint64_t index) const;

  /// A wrong index or length, or a buffer that has been given back, gives a slice that every
  /// operation refuses.
  [[nodiscard]] Slice slice(std::uint64_t index, std::size_t length_bytes) const;
  [[nodiscard]] Slice slice(std::uint64_t index) const;
  /// Where a peer finds that buffer in region().remote().
  [[nodiscard]] std::uint64_t offset_bytes(std::uint64_t index) const;
  [[nodiscard]] Region& region() const;

 private:
  explicit BufferPool(std::unique_ptr<detail::BufferPoolState> state);
  [[nodiscard]] detail::BufferPoolState& state() const;
  std::unique_ptr<detail::BufferPoolState> state_;
};

}  // namespace farblock::fabric
