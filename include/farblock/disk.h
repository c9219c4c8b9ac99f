// The client library: a remote disk, through blocking calls or asynchronous queues.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "farblock/result.h"

namespace farblock {

namespace initiator {
class DiskState;
class Memory;
class QueueBackend;
struct Internals;

/// Identifies a Buffer, even after it has been destroyed. Only the library uses its members.
class MemoryRef {
 public:
  MemoryRef() = default;
  MemoryRef(const Memory* memory, std::uint64_t id = 0) : memory_(memory), id_(id) {}
  operator const Memory*() const { return memory_; }
  const Memory* operator->() const { return memory_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }

 private:
  const Memory* memory_ = nullptr;
  std::uint64_t id_ = 0;
};

template <typename T>
concept PlainValue = std::is_trivially_copyable_v<T>;
template <typename T>
concept WritableValue = PlainValue<T> && !std::is_const_v<T>;
template <typename T>
concept Text = std::is_convertible_v<T, std::string_view>;
}  // namespace initiator

struct DiskOptions {
  /// Open for writing. Unless the volume is shared, only one client at a time can.
  bool writable = false;
  /// Take the volume from its present writer, whose writes then fail with kFenced.
  bool force = false;
  /// This client's name, which the target shows to others. If empty, a random name is used.
  std::string name{};
  /// The pre-shared key, if the target requires one; see Key::load. `vhost:` ignores it.
  std::optional<Key> key{};
  /// Limits connecting and each control step. The disk reconnects if the target is silent for this
  /// long, or for half as long if the disk has several addresses.
  std::chrono::milliseconds control_timeout = std::chrono::seconds(5);
  /// How long requests wait, through reconnects, before they fail. Zero means no limit.
  std::chrono::milliseconds io_timeout = std::chrono::seconds(30);
  /// RDMA settings. If its log callback is empty, `log` is used.
  fabric::DomainOptions fabric{};
  /// While it blocks, only this disk waits. It may open, use and close other disks, but must not
  /// wait for a request of this one.
  LogCallback log{};
  /// Read the volume as it was when it was opened, while others go on writing it. Not with
  /// `writable`. The target keeps the old content of what they write until the disk is closed.
  bool snapshot = false;
};

struct DiskInfo {
  /// Rises when the volume grows, and never falls.
  std::uint64_t size_bytes = 0;
  /// Every request's offset and length are multiples of this.
  std::uint32_t block_size_bytes = 0;
  /// The volume is read-only for everyone or for this key, however the disk was opened.
  bool read_only = false;
  /// The volume is known to live only in its target's memory.
  bool in_ram = false;
  /// The volume is known to let several clients write at once.
  bool shared = false;
  /// The limit for a queue's read or write. A discard or write-zeroes may be any length.
  std::uint32_t max_request_bytes = 0;
  std::uint32_t max_segments = 0;
  std::uint32_t max_queues = 0;
  std::uint32_t max_depth = 0;
  std::string transport{};  ///< "shm", "tcp", "rdma", "ucx" or "vhost".
};

/// A range of a Buffer, at any alignment. Requests refuse it once the buffer has been released.
struct Segment {
  initiator::MemoryRef memory{};
  std::uint64_t offset_bytes = 0;
  std::uint32_t size_bytes = 0;
};

/// Memory that the target may read and write. Any queue of its disk can use it. Thread: any.
class Buffer {
 public:
  Buffer() = default;
  /// Leaves `other` empty. Its segments stay valid.
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  /// Calls release(). If a request still uses it, allocated memory is kept until that request
  /// completes. Registered memory cannot be kept, so the program aborts.
  ~Buffer();

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size_bytes() const { return bytes_.size(); }
  /// Requests refuse a range that is not inside the buffer, or whose length needs over 32 bits.
  [[nodiscard]] Segment segment(std::uint64_t offset_bytes, std::uint64_t length_bytes) const {
    return {ref_, offset_bytes,
            length_bytes > UINT32_MAX ? UINT32_MAX : static_cast<std::uint32_t>(length_bytes)};
  }

  /// Revokes the target's access, and leaves the buffer empty. Blocks.
  /// Errors: kBusy if a request uses it, and nothing changes; kTimedOut if a stopped target may
  ///   still touch the memory. After either error it can be called again.
  Result<> release();

 private:
  friend struct initiator::Internals;
  std::shared_ptr<initiator::Memory> memory_;
  initiator::MemoryRef ref_;
  std::span<std::byte> bytes_;
};

struct IoOptions {
  bool force_unit_access = false;  ///< A write or write-zeroes is durable when it completes.
  bool unmap = false;              ///< A write-zeroes may free the space.
};

struct IoCompletion {
  std::uint64_t tag;
  Errc status;  ///< The target's result, or the reason why there is none.
};

/// Asynchronous requests. Only wait() and the destructor block.
///
/// Thread: one at a time. A call during another thread's call aborts, as does one after a move.
/// Ownership: a request borrows its segments' memory until it completes; the list is copied.
/// Completion: a request that returns kOk completes exactly once, in any order; others do not
///   start. A request past the end completes with kOutOfRange.
/// Errors: kQueueFull (take completions, then retry); kInvalidArgument (not whole blocks, too
///   large, or a segment that is outside its buffer, or whose buffer is gone or another disk's);
///   kReadOnly (the disk was not opened for writing).
/// Fork: in a child, new requests fail and unfinished ones complete with kDisconnected. wait() does
///   not sleep, and arm() returns false.
class Queue {
 public:
  Queue(Queue&&) noexcept;
  Queue& operator=(Queue&&) noexcept;
  /// Waits until nothing can touch the buffers of its requests, whose results are dropped.
  ~Queue();

  Errc read(std::uint64_t offset_bytes, std::span<const Segment> segments, std::uint64_t tag);
  Errc read(std::uint64_t offset_bytes, const Segment& segment, std::uint64_t tag) {
    return read(offset_bytes, {&segment, 1}, tag);
  }
  Errc read(std::uint64_t offset_bytes, std::initializer_list<Segment> segments,
            std::uint64_t tag) {
    return read(offset_bytes, {segments.begin(), segments.size()}, tag);
  }
  Errc write(std::uint64_t offset_bytes, std::span<const Segment> segments, std::uint64_t tag,
             IoOptions options = {});
  Errc write(std::uint64_t offset_bytes, const Segment& segment, std::uint64_t tag,
             IoOptions options = {}) {
    return write(offset_bytes, {&segment, 1}, tag, options);
  }
  Errc write(std::uint64_t offset_bytes, std::initializer_list<Segment> segments, std::uint64_t tag,
             IoOptions options = {}) {
    return write(offset_bytes, {segments.begin(), segments.size()}, tag, options);
  }
  /// Makes every write durable that has completed, on any queue.
  Errc flush(std::uint64_t tag);
  /// Afterwards the range's content is undefined.
  Errc discard(std::uint64_t offset_bytes, std::uint64_t size_bytes, std::uint64_t tag);
  Errc write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes, std::uint64_t tag,
                    IoOptions options = {});

  /// Sends the requests made so far, as one batch.
  void submit();
  /// Submits, and fills the front of `out` with completions. Returns how many.
  std::size_t poll(std::span<IoCompletion> out);
  /// Polls, and sleeps when idle, until there is a completion. Returns 0 after `timeout`.
  std::size_t wait(std::span<IoCompletion> out, std::chrono::nanoseconds timeout);

  /// For your own epoll loop: poll() until it returns 0; then, if arm() returns true, sleep until
  /// fd() is readable.
  [[nodiscard]] int fd() const;
  [[nodiscard]] bool arm();

 private:
  friend struct initiator::Internals;
  Queue();
  std::unique_ptr<initiator::QueueBackend> backend_;
};

/// How far a volume had been written at one moment. Only written_between() reads it.
struct WriteMark {
  std::array<std::byte, 48> bytes{};
};

/// A range of a disk that may hold data.
struct Extent {
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;

  bool operator==(const Extent&) const = default;
};

/// Describes a disk from the offset that was asked for up to `end_bytes`. All of that outside
/// `data` reads as zeros.
struct ExtentMap {
  std::vector<Extent> data{};  ///< In order, and in whole blocks.
  std::uint64_t end_bytes = 0;
};

enum class Written : std::uint8_t { kNo, kYes, kUnknown };

/// Whether any client's write, discard or write-zeroes ran at any time between two marks. If none
/// did, reads that began after the first and ended before the second have seen one state.
/// The result is kUnknown on `vhost:` and with an older target; after a restart or failover of the
/// target, if a writer was or has been attached; and for an RBD image that is shared, or that is
/// written through another target.
Written written_between(const WriteMark& earlier, const WriteMark& later);

/// An open volume. Thread: any; every call blocks. It stays attached until it and all its queues
/// and buffers are gone. It installs no signal handler. A call after a move from it aborts.
/// Fork: in a child, the calls of a disk and of its queues fail at once with kDisconnected, and
///   destructors leave everything to the parent. info() returns the values from open().
class Disk {
 public:
  /// `address`: tcp://HOST[:PORT]/VOLUME, rdma://…, ucx://…, shm:SOCKET/VOLUME or vhost:SOCKET.
  /// Errors: kAccessDenied for a missing or wrong key; kNotFound; kBusy, with the writer's name;
  ///   kReadOnly; kRefused or kTimedOut if the target is not there.
  static Result<Disk> open(std::string_view address, const DiskOptions& options = {});
  /// Several paths to one volume, all of one transport. The disk uses the first that answers, and
  /// fails over to another when it loses that one.
  static Result<Disk> open(const std::vector<std::string>& addresses,
                           const DiskOptions& options = {});
  static Result<Disk> open(std::initializer_list<std::string_view> addresses,
                           const DiskOptions& options = {}) {
    return open(std::vector<std::string>(addresses.begin(), addresses.end()), options);
  }
  template <initiator::Text T, std::size_t kCount>
  static Result<Disk> open(std::span<T, kCount> addresses, const DiskOptions& options = {}) {
    return open(std::vector<std::string>(addresses.begin(), addresses.end()), options);
  }

  Disk(Disk&&) noexcept = default;
  Disk& operator=(Disk&&) noexcept = default;
  ~Disk() = default;

  [[nodiscard]] DiskInfo info() const;
  /// Set if every request fails from now on: kDataLost if a different volume came back, kFenced if
  /// another writer took it, or kDisconnected in a child of fork(). It stays empty when a flush
  /// reports lost writes with kDataLost: the disk still works, and the writes can be repeated.
  [[nodiscard]] std::optional<Error> failure() const;

  /// Reads or writes any number of whole blocks. The memory need not be registered.
  Result<> read(std::uint64_t offset_bytes, std::span<std::byte> data);
  Result<> write(std::uint64_t offset_bytes, std::span<const std::byte> data,
                 IoOptions options = {});
  /// The same for the bytes of a span of plain values.
  template <initiator::WritableValue T, std::size_t kCount>
  Result<> read(std::uint64_t offset_bytes, std::span<T, kCount> data) {
    return read(offset_bytes, std::span<std::byte>(std::as_writable_bytes(data)));
  }
  template <initiator::PlainValue T, std::size_t kCount>
  Result<> write(std::uint64_t offset_bytes, std::span<T, kCount> data, IoOptions options = {}) {
    return write(offset_bytes, std::span<const std::byte>(std::as_bytes(data)), options);
  }
  Result<> flush();
  Result<> discard(std::uint64_t offset_bytes, std::uint64_t size_bytes);
  Result<> write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes,
                        IoOptions options = {});

  /// Asks the target for a mark, and waits for up to `io_timeout`. It needs no right to write.
  Result<WriteMark> write_mark();

  /// Says which parts of the range hold data. The answer may cover only a start of it, but never
  /// nothing: ask again from its `end_bytes`. On `vhost:` and with an older target, all is data.
  Result<ExtentMap> extents(std::uint64_t offset_bytes, std::uint64_t size_bytes);

  /// Opens a queue for up to `depth` requests at once.
  Result<Queue> open_queue(std::uint32_t depth = 128);

  /// Allocates zeroed, page-aligned memory.
  Result<Buffer> allocate(std::size_t size_bytes);
  /// Registers the caller's memory, which must outlive the buffer. For a shared mapping, pass its
  /// file: without one, `shm:` costs a copy and `vhost:` fails with kUnsupported. If the memory is
  /// not a shared mapping of `fd` at that offset, `vhost:` fails with kInvalidArgument, and the
  /// other transports log a warning and ignore the file.
  Result<Buffer> register_memory(std::span<std::byte> memory, int fd = -1,
                                 std::uint64_t fd_offset_bytes = 0);
  template <initiator::WritableValue T, std::size_t kCount>
  Result<Buffer> register_memory(std::span<T, kCount> memory, int fd = -1,
                                 std::uint64_t fd_offset_bytes = 0) {
    return register_memory(std::span<std::byte>(std::as_writable_bytes(memory)), fd,
                           fd_offset_bytes);
  }

 private:
  friend struct initiator::Internals;
  Disk() = default;
  std::shared_ptr<initiator::DiskState> state_;
};

struct VolumeInfo {
  std::string name{};
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 0;
  bool read_only = false;  ///< For everyone, or for this key.
  bool shared = false;
  bool in_ram = false;
  /// The space that it takes, with what it shares with clones, if the target knows that.
  std::optional<std::uint64_t> used_bytes{};
  bool in_pool = false;
  bool is_snapshot = false;
  std::string origin{};  ///< The volume of which it is a snapshot or a clone, or empty.
};

// These two block, attach nothing, and use only the key, the timeouts, the fabric settings and the
// log of `options`. Several addresses are tried in turn until a target answers.

/// Lists the volumes that the key may use, sorted by name, or only the one that the address names.
/// A pool's manager sees the whole pool, also the volumes that its key cannot open.
Result<std::vector<VolumeInfo>> list_volumes(const std::vector<std::string>& addresses,
                                             const DiskOptions& options = {});
template <initiator::Text T, std::size_t kCount>
Result<std::vector<VolumeInfo>> list_volumes(std::span<T, kCount> addresses,
                                             const DiskOptions& options = {}) {
  return list_volumes(std::vector<std::string>(addresses.begin(), addresses.end()), options);
}

/// Grows a volume, even while another client writes to it. Attached disks see the new size. Waits
/// for up to `io_timeout`.
/// Errors: kInvalidArgument (smaller, or not whole blocks), kReadOnly, kNoSpace.
Result<VolumeInfo> resize_volume(const std::vector<std::string>& addresses,
                                 std::uint64_t size_bytes, const DiskOptions& options = {});
template <initiator::Text T, std::size_t kCount>
Result<VolumeInfo> resize_volume(std::span<T, kCount> addresses, std::uint64_t size_bytes,
                                 const DiskOptions& options = {}) {
  return resize_volume(std::vector<std::string>(addresses.begin(), addresses.end()), size_bytes,
                       options);
}

}  // namespace farblock
