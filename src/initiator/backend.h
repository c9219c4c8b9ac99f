// The interfaces behind Disk, Queue and Buffer, which a session and a vhost client implement.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "block/extents.h"
#include "block/op.h"
#include "block/write_history.h"
#include "farblock/disk.h"
#include "farblock/fabric.h"
#include "initiator/buffer_table.h"
#include "os/process/misuse.h"
#include "os/thread/loop.h"

namespace farblock::initiator {

/// Implements a Buffer, and keeps its backend alive.
class Memory {
 public:
  virtual ~Memory() = default;
  /// See Buffer::release.
  virtual Result<> release() = 0;

  std::span<std::byte> bytes;
  std::shared_ptr<BufferTable> table;  ///< The disk's table.
  bool allocated = false;              ///< The library owns the memory, not the caller.
};

struct IoRequest {
  block::Op op;
  IoOptions options;
  std::uint64_t offset_bytes;
  std::uint64_t size_bytes;
  std::span<const Segment> segments;
  std::uint64_t tag;
};

/// Implements a Queue, with the same contract, and keeps its backend alive.
class QueueBackend {
 public:
  QueueBackend(std::size_t depth, std::size_t max_segments) : buffers(depth, max_segments) {}
  virtual ~QueueBackend();

  /// Queue has checked the request against `limits`, but not against the volume's size.
  virtual Errc start(const IoRequest& request) = 0;
  virtual void submit() = 0;
  virtual std::size_t poll(std::span<IoCompletion> out) = 0;
  [[nodiscard]] virtual int fd() const = 0;
  virtual bool arm() = 0;
  /// See join_loop(). By default the loop watches fd().
  virtual Result<> join(os::Loop& loop, os::Poller& poller) { return loop.watch(poller, fd()); }
  virtual void leave(os::Loop& loop) { loop.unwatch(fd()); }
  [[nodiscard]] virtual fabric::Counters counters() const { return {}; }
  /// poll() for a child of fork(): fails each request with kDisconnected, touching nothing shared.
  virtual std::size_t fail_inherited(std::span<IoCompletion> out) = 0;

  /// Filled in by Disk::open_queue.
  struct Limits {
    std::shared_ptr<BufferTable> table;
    std::uint32_t block_size_bytes = 0;
    std::uint32_t max_request_bytes = 0;
    std::uint32_t max_segments = 0;
    bool writable = false;
  } limits;
  os::CallerCheck caller{"a Queue"};
  /// The buffers that each unfinished request uses. RequestTable keeps them up to date.
  QueueBuffers buffers;
};

/// Thread: any; every call may block.
class Backend {
 public:
  virtual ~Backend() = default;
  [[nodiscard]] virtual DiskInfo info() const = 0;
  virtual Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) = 0;
  virtual Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) = 0;
  /// Ignores `options.access`: the target may always read and write.
  virtual Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory,
                                                          fabric::RegionOptions options) = 0;
  /// See Disk::write_mark. The default is a mark of zeros, which compares as unknown.
  virtual Result<block::WriteMark> write_mark() { return block::WriteMark{}; }
  /// See Disk::extents. The range is valid and not empty. By default all is data.
  virtual Result<block::ExtentMap> extents(block::Extent range) {
    return block::ExtentMap{{range}, range.offset_bytes + range.length_bytes};
  }
  /// Why a request has just completed with `status`, if more is known than the code says.
  [[nodiscard]] virtual std::string explain(Errc /*status*/) const { return ""; }
  /// The code with which every request fails from now on, or kOk. See Disk::failure.
  [[nodiscard]] virtual Errc failure() const = 0;

  const std::shared_ptr<BufferTable> buffers = std::make_shared<BufferTable>();
};

/// Has access to the private parts of the public classes.
struct Internals {
  static Disk make_disk(std::shared_ptr<Backend> backend, bool writable);
  static Result<Queue> open_queue(Backend& backend, std::uint32_t depth, bool writable);
  static Result<Buffer> make_buffer(const Backend& backend, Result<std::shared_ptr<Memory>> memory);
  static Result<Buffer> allocate(Backend& backend, std::size_t size_bytes);
  static QueueBackend& backend_of(const Queue& queue) { return *queue.backend_; }
};

}  // namespace farblock::initiator
