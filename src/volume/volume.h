// The asynchronous interface that every kind of volume implements.
//
// The RBD plug-in depends on Request's layout up to `volume`, and on the number of Volume's virtual
// functions. Give kRbdPluginSymbol a new version when either changes.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "block/extents.h"
#include "block/op.h"
#include "farblock/result.h"
#include "os/intrusive_list.h"

namespace farblock::volume {

class ClusterLock;
class IoChannel;
class MappedFile;
class Volume;

struct Info {
  /// The size when it was opened; see Volume::size_bytes(). A whole number of blocks, not zero.
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 512;
  bool read_only = false;
  bool shared = false;  ///< Several initiators may write at once.
  bool is_ram = false;
  /// Never zero. A file keeps its identity in the next process, and an RBD image has the same on
  /// every host. Each RAM volume gets a new one, and so does storage that was replaced or restored.
  std::uint64_t identity = 0;
  /// Segments whose addresses and lengths are not multiples of this work too, but are copied.
  std::uint32_t memory_alignment_bytes = 1;
  /// The kernel may go on reading and writing a request's memory after this process was killed.
  bool io_outlives_process = false;
  /// Such I/O may use a client's memory all the same, under IoChannel::keep_open().
  bool direct_io_may_borrow = false;
};

/// The caller owns a request, and may derive from it to add state. From IoChannel::start() until
/// `on_complete` is called, the request, its list of segments and their memory must not change.
struct Request {
  block::Op operation = block::Op::kRead;
  bool force_unit_access = false;  ///< kWrite, kWriteZeroes: durable before it completes.
  bool unmap = false;              ///< kWriteZeroes: the space may be freed.
  Errc result = Errc::kOk;         ///< Set when it completes.
  std::uint64_t offset_bytes = 0;
  std::uint64_t length_bytes = 0;
  std::span<const iovec> segments;  ///< kRead, kWrite: any number, `length_bytes` in all.

  // For the channel and the volume.
  Volume* volume = nullptr;
  IoChannel* channel = nullptr;
  Request* next = nullptr;

  /// IoChannel::poll() calls this once. It may start requests, including this one.
  void (*on_complete)(Request&) = [](Request&) {};
};
using RequestList = os::IntrusiveFifo<Request>;

/// Whether all segments meet Info::memory_alignment_bytes.
inline bool is_aligned(const Request& request, const Info& info) {
  if (info.memory_alignment_bytes == 1) return true;
  std::uintptr_t bits = 0;
  for (const iovec& segment : request.segments) {
    bits |= reinterpret_cast<std::uintptr_t>(segment.iov_base) | segment.iov_len;
  }
  return bits % info.memory_alignment_bytes == 0;
}

/// Ways to a volume's bytes that bypass Volume::execute(). They live as long as the volume.
struct DirectAccess {
  /// A RAM volume's bytes, page-aligned, which callers may read and write. After Volume::grow() a
  /// new call gives a longer span at the same address.
  std::span<std::byte> memory;
  /// For a file on tmpfs: callers may try to read through this.
  MappedFile* mapped_file = nullptr;
};

/// Thread: any. A volume must outlive the requests that are started on it.
class Volume {
 public:
  /// What another process has done to a volume's file. From then on, writes and flushes fail.
  struct Damage {
    std::string cause;  ///< Includes the remedy.
    /// The file has only lost its name: reads go on, and closing it may lose its data.
    bool holds_data = false;
  };

  virtual ~Volume() = default;

  [[nodiscard]] virtual const Info& info() const = 0;

  /// The present size, which never falls. Takes no lock.
  [[nodiscard]] virtual std::uint64_t size_bytes() const { return info().size_bytes; }

  /// Blocks until the volume durably has that size; requests go on meanwhile. The added range reads
  /// as zeros, unless the storage was longer already, as a block device must be. Asking for the
  /// present size succeeds.
  /// Errors: kInvalidArgument (smaller, or not whole blocks), kReadOnly, kNoSpace, kUnsupported.
  virtual Result<> grow(std::uint64_t size_bytes);

  /// Null unless other targets can serve this volume too. It lives as long as the volume.
  [[nodiscard]] virtual ClusterLock* cluster_lock() { return nullptr; }

  /// Empty if every request has to go through execute(), as by default it must under a Layer.
  [[nodiscard]] virtual DirectAccess direct_access() { return {}; }

  /// Call this before DirectAccess::memory is registered with a device that pins pages. Discards
  /// then no longer free pages, because the device would go on using the old ones.
  virtual void keep_pages() {}

  /// How many syncs have failed since it was opened. A failure is counted before any flush that it
  /// could affect completes. A flush proves nothing about writes from before the count last rose.
  [[nodiscard]] virtual std::uint64_t failed_syncs() const { return 0; }

  /// Call this once, before any request. `on_failure` gets each new failed_syncs() before any
  /// request completes with that failure. It runs on a thread that it may block.
  virtual void watch_syncs(const std::function<void(std::uint64_t)>& /*on_failure*/) {}

  /// Says whether a client is attached or holds the claim. Only then does another process's write
  /// to the storage count as damage. Thread: one. Never blocks.
  virtual void set_in_use(bool /*in_use*/) {}

  /// Never blocks.
  [[nodiscard]] virtual std::optional<Damage> damage() const { return std::nullopt; }

  /// For a read-only local file or device, a number that changes when another process writes the
  /// storage. For other volumes, 0. Never blocks.
  [[nodiscard]] virtual std::uint64_t outside_changes() const { return 0; }

  /// Describes a start of the range that is not empty, with `max_extents` at most. The range is
  /// whole blocks of the volume. It takes in every write that has completed. Blocks. By default all
  /// is data.
  virtual Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents);

  /// The space that it takes, with what it shares with clones, if that is cheap to find. Blocks.
  [[nodiscard]] virtual std::optional<std::uint64_t> used_bytes() { return std::nullopt; }

  /// What its storage has left for it, if that is known. Blocks.
  [[nodiscard]] virtual std::optional<std::uint64_t> free_bytes() { return std::nullopt; }

  /// Names its storage for an operator, such as "/srv/vm.img". Never blocks.
  [[nodiscard]] virtual std::string storage_name() const { return "its storage"; }

  /// The regular file that holds it, to reflink from and to find its filesystem. Or -1.
  [[nodiscard]] virtual int regular_file() const { return -1; }

  /// A read-only volume that shows this moment, if the storage has snapshots of its own, and
  /// otherwise null. The snapshot ends with the result, which must not outlive this volume. Blocks.
  virtual Result<std::shared_ptr<Volume>> open_temporary_snapshot() { return nullptr; }

  /// IoChannel::start() calls this with a request that it has checked. It must not block, and must
  /// hand the request to its `channel`'s complete() or post_completion() once, now or later.
  virtual void execute(Request& request) = 0;
};

}  // namespace farblock::volume
