// What stands behind a Disk: a session with a target, or a vhost-user-blk device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "block/op.h"
#include "block/write_history.h"
#include "farblock/disk.h"
#include "farblock/fabric.h"
#include "initiator/buffer_table.h"
#include "os/process/misuse.h"

namespace farblock::initiator {

/// What stands behind a Buffer. It keeps its backend alive.
class Memory {
 public:
  virtual ~Memory() = default;
  /// See Buffer::release.
  virtual Result<> release() = 0;

  std::span<std::byte> bytes;
  std::shared_ptr<BufferTable> table;  ///< Its disk's.
  bool allocated = false;              ///< It is the library's memory, not the caller's.
};

struct IoRequest {
  block::Op kind;
  IoOptions options;
  std::uint64_t offset_bytes;
  std::uint64_t size_bytes;
  std::span<const Segment> segments;
  std::uint64_t tag;
};

/// What stands behind a Queue, with the same contract. It keeps its backend alive.
class QueueBackend {
 public:
  QueueBackend(std::size_t depth, std::size_t max_segments) : buffers(depth, max_segments) {}
  virtual ~QueueBackend();

  /// Queue has checked the request against `checks`, though not against the volume's end.
  virtual Errc start(const IoRequest& request) = 0;
  virtual void submit() = 0;
  virtual std::size_t poll(std::span<IoCompletion> out) = 0;
  [[nodiscard]] virtual int fd() const = 0;
  virtual bool arm() = 0;
  [[nodiscard]] virtual fabric::Counters counters() const { return {}; }
  /// poll() for a child of fork(): completes each request with kDisconnected, and touches nothing
  /// that the parent shares.
  virtual std::size_t fail_inherited(std::span<IoCompletion> out) = 0;

  /// Filled in by Disk::open_queue.
  struct Checks {
    std::shared_ptr<BufferTable> table;
    std::uint32_t block_size_bytes = 0;
    std::uint32_t max_request_bytes = 0;
    std::uint32_t max_segments = 0;
    bool writable = false;
  } checks;
  os::CallerCheck caller{"a Queue"};
  /// The backend sets a request's at its start, and clears them at its end.
  QueueBuffers buffers;
};

/// Thread: any; every call may block.
class Backend {
 public:
  virtual ~Backend() = default;
  [[nodiscard]] virtual DiskInfo info() const = 0;
  virtual Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) = 0;
  virtual Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) = 0;
  virtual Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory, int fd,
                                                          std::uint64_t fd_offset_bytes) = 0;
  /// See Disk::write_mark. By default one that says nothing.
  virtual Result<block::WriteMark> write_mark() { return block::WriteMark{}; }
  /// Why a request has just completed with `status`, if more is known than the code says.
  [[nodiscard]] virtual std::string explain(Errc /*status*/) const { return ""; }
  /// See Disk::failure.
  [[nodiscard]] virtual std::optional<Error> failure() const = 0;

  const std::shared_ptr<BufferTable> buffers = std::make_shared<BufferTable>();
};

/// Any vhost-user-blk server, at the socket `path`.
Result<std::shared_ptr<Backend>> open_vhost(const std::string& path, const DiskOptions& options);

}  // namespace farblock::initiator
