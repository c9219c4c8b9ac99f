// Pools for programs with many threads: of workers, and of registered buffers.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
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
class PoolListenerState;
class PoolState;
class BufferPoolState;
}  // namespace detail

/// An operation of a SharedEndpoint. It cannot move, because it is its own entry in the worker's
/// queue, so starting it neither allocates nor locks. Destroy it before its endpoint. Thread: one
/// at a time.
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
  friend class detail::PoolThread;
  friend class detail::PoolConnection;

  struct Arguments {
    Errc (*post)(Endpoint&, Slices, const Arguments&, Post how);
    Operation operation;
    RemoteRegion region;
    std::uint64_t offset_bytes;
    std::uint64_t value;
    std::uint64_t mask;
    std::span<const std::byte> header;
    bool tagged;
  };

  Pending(detail::PoolConnection& connection, std::span<const Slice> data, Post how,
          const Arguments& arguments);
  void finish(const Completion& completion);
  void refuse(Errc code);

  detail::PoolConnection& connection_;
  Arguments arguments_;
  Post how_;
  const void* thread_;
  std::array<Slice, kMaxSlices> slices_;
  std::size_t slice_count_ = 0;
  std::uint64_t refusals_before_ = 0;
  Pending* next_ = nullptr;
  Completion completion_{};
  std::atomic<std::uint32_t> state_{0};
};

/// A connection of a WorkerPool. Thread: any number at once. Its calls are those of Endpoint, and
/// take effect in the order that they were made. A call that finds no free slot waits for one. All
/// threads share one cache of remote keys. It drops the peer's active messages and immediates.
///
/// A silent call ends as soon as the worker has taken it, so its Pending need not be kept. Its
/// buffers stay borrowed until a later call frees them, as on an Endpoint. If it fails, each
/// thread's next flush fails, and so do that thread's atomic writes before that flush. A failed
/// silent read also fails each thread's next read, unless that thread flushes first.
class SharedEndpoint {
 public:
  SharedEndpoint(SharedEndpoint&&) noexcept;
  SharedEndpoint& operator=(SharedEndpoint&&) noexcept;
  /// Closes, and waits for the end.
  ~SharedEndpoint();

  Pending send(Slices data, Post post = {}) const;
  /// Messages that came before the peer's close() can still be received after it.
  Pending receive(Slices buffer) const;
  Pending send_tagged(std::uint64_t tag, Slices data, Post post = {}) const;
  Pending receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer) const;
  /// `header` is borrowed too.
  Pending send_active(std::span<const std::byte> header, Slices payload = {}, Post post = {}) const;
  Pending write(Slices source, const RemoteRegion& region, std::uint64_t offset_bytes,
                Post post = {}) const;
  Pending write_with_immediate(Slices source, const RemoteRegion& region,
                               std::uint64_t offset_bytes, std::uint32_t immediate,
                               Post post = {}) const;
  Pending read(Slices destination, const RemoteRegion& region, std::uint64_t offset_bytes,
               Post post = {}) const;
  Pending atomic_write(std::uint64_t value, const RemoteRegion& region, std::uint64_t offset_bytes,
                       Post post = {}) const;
  Pending flush(Post post = {}) const;
  Pending flush_persistent(const RemoteRegion& region, std::uint64_t offset_bytes,
                           std::uint64_t size_bytes, Post post = {}) const;

  /// Like those of Endpoint. Calls that still wait for a slot end with kDisconnected.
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
  friend class PoolListener;
  friend class WorkerPool;
  explicit SharedEndpoint(std::unique_ptr<detail::PoolConnection> connection);
  [[nodiscard]] detail::PoolConnection& connection() const;
  std::unique_ptr<detail::PoolConnection> connection_;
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

 private:
  friend class WorkerPool;
  explicit PoolListener(std::unique_ptr<detail::PoolListenerState> state);
  std::unique_ptr<detail::PoolListenerState> state_;
};

struct WorkerPoolOptions {
  std::size_t workers = 1;
  /// If not empty: one pinned worker for each, in place of `workers`.
  std::vector<unsigned> cpus{};
};

/// Workers on threads of their own, which take new connections in turn and sleep when idle. They
/// live until the pool and all its endpoints and listeners are gone. Thread: any number at once.
class WorkerPool {
 public:
  WorkerPool(const WorkerPool&) = default;  // In place of a move too, so that none is ever empty.
  WorkerPool& operator=(const WorkerPool&) = default;
  ~WorkerPool() = default;

  static Result<WorkerPool> create(const Domain& domain, const WorkerPoolOptions& options = {});

  /// Blocks until the connection is made, or has failed.
  [[nodiscard]] Result<SharedEndpoint> connect(std::string_view address,
                                               const ConnectOptions& options = {}) const;
  /// If `address` is empty, the provider picks one.
  [[nodiscard]] Result<PoolListener> listen(std::string_view address,
                                            const KeyRing& keys = {}) const;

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
