// Volumes of every kind behind one asynchronous interface, and a worker's queue to all of them.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "block/op.h"
#include "farblock/result.h"

namespace farblock::volume {

struct Info {
  /// When it was opened; see Volume::size_bytes(). A whole number of blocks, and not zero.
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 512;
  bool read_only = false;
  bool shared = false;  ///< Several initiators may write at once.
  bool is_ram = false;
  /// Never zero. The same for the same file in the next process, and for the same RBD image on
  /// every host; another for every RAM volume, and for storage that was replaced or restored.
  std::uint64_t identity = 0;
  /// Any segments work. Those whose addresses and lengths are multiples of this are not copied.
  std::uint32_t memory_alignment_bytes = 1;
  /// The kernel may go on reading and writing a request's memory after this process was killed.
  bool io_outlives_process = false;
};

class Cluster;
class MappedFile;
class IoChannel;
class Volume;

/// The caller's: derive from it to add state. From IoChannel::start() until IoChannel::poll()
/// returns it, the request, its list of segments and their memory are borrowed and must not change.
struct Request {
  block::Op operation = block::Op::kRead;
  bool force_unit_access = false;  ///< kWrite, kWriteZeroes: durable before it finishes.
  bool unmap = false;              ///< kWriteZeroes: the space may be given back.
  Errc result = Errc::kOk;         ///< Set when it finishes.
  std::uint64_t offset_bytes = 0;
  std::uint64_t length_bytes = 0;
  std::span<const iovec> segments;  ///< kRead, kWrite: any number, `length_bytes` in all.

  // For this layer's use.
  Volume* volume = nullptr;
  IoChannel* queue = nullptr;
  Request* next = nullptr;
};

/// Thread: any. It must outlive the requests started on it.
class Volume {
 public:
  /// What another process has done to a volume's file. Writes and flushes then fail for good.
  struct Damage {
    std::string cause;  ///< With the remedy.
    /// The file has only lost its name: reads go on, and closing it may lose its data.
    bool holds_data = false;
  };

  virtual ~Volume() = default;

  [[nodiscard]] virtual const Info& info() const = 0;

  /// The size now. It never falls. Takes no lock.
  [[nodiscard]] virtual std::uint64_t size_bytes() const { return info().size_bytes; }

  /// Blocks until the volume durably has that size; requests go on meanwhile. What is added reads
  /// as zeros, unless the storage was longer already, as a block device must be. Its present size
  /// is no error.
  /// Errors: kInvalidArgument (smaller, or not whole blocks), kReadOnly, kNoSpace, kUnsupported.
  virtual Result<> grow(std::uint64_t size_bytes);

  /// Null unless other targets can serve this volume too (volume/cluster_lock.h). Lives as long as
  /// it.
  [[nodiscard]] virtual Cluster* cluster() { return nullptr; }

  /// A RAM volume's bytes, which callers may read and write in place, with no queue; otherwise
  /// empty. Page-aligned. After grow() it is longer, and starts at the same address.
  [[nodiscard]] virtual std::span<std::byte> memory() { return {}; }

  /// Null unless it is a file in RAM, which callers may try to read through this, with no queue.
  /// Lives as long as the volume.
  [[nodiscard]] virtual MappedFile* mapped_file() { return nullptr; }

  /// Call it before memory() is registered with a device that pins pages. From then on, discards
  /// do not give pages back, which would leave the device with the old ones.
  virtual void keep_pages() {}

  /// How many syncs have failed since it was opened. A failure is counted before any flush that
  /// it could affect finishes, so a flush proves nothing about writes from before a rise.
  [[nodiscard]] virtual std::uint64_t failed_syncs() const { return 0; }

  /// Once, before any request. `on_failure` gets each new failed_syncs() before any request hears
  /// of that failure, on a thread that it may block.
  virtual void watch_syncs(const std::function<void(std::uint64_t)>& /*on_failure*/) {}

  /// Whether a client is attached or holds the claim. Only then does another process's write to
  /// the storage count as damage. Thread: one. Never blocks.
  virtual void set_in_use(bool /*in_use*/) {}

  /// Never blocks.
  [[nodiscard]] virtual std::optional<Damage> damage() const { return std::nullopt; }

  /// Of a read-only local file or device: a number that differs once another process has written
  /// the storage. Otherwise 0. Never blocks.
  [[nodiscard]] virtual std::uint64_t outside_changes() const { return 0; }

  /// For IoChannel::start(), which has checked the request and set its `queue`. Must not block.
  /// Ends the request exactly once, now or later, with IoChannel::finish() or
  /// IoChannel::finish_remotely().
  virtual void execute(Request& request) = 0;
};

class Ring;

/// One worker's way to every volume. A slow volume delays only its own requests.
/// Thread: one, which need not be its creator. No call blocks.
class IoChannel {
 public:
  static Result<std::unique_ptr<IoChannel>> create();
  /// Waits for the requests that have not finished, and drops them.
  ~IoChannel();

  /// Never refuses: what cannot start yet waits its turn. Requests finish in any order, each
  /// exactly once and only through poll().
  /// Results: kOutOfRange, kReadOnly, kInvalidArgument (not whole blocks), kNoSpace, kIo;
  /// kDisconnected after Cluster::Events::lost.
  void start(Volume& volume, Request& request);

  /// Hands the kernel all that was started, in one system call at most. poll() does so too.
  void submit();

  /// The front of `out`, filled with finished requests. No system call when there is nothing to do.
  std::span<Request*> poll(std::span<Request*> out);

  /// As os::Poller::arm(): until the next poll(), a finished request makes fd() readable. False if
  /// there is work for poll() already.
  bool arm();
  [[nodiscard]] int fd() const;

  /// Requests started and not yet returned by poll().
  [[nodiscard]] std::size_t in_flight() const;

  /// For volumes, on the queue's thread.
  void finish(Request& request, Errc result);
  /// For volumes, on any other thread.
  void finish_remotely(Request& request, Errc result);
  /// For volumes: the queue's io_uring; null where that is forbidden.
  [[nodiscard]] Ring* ring() const;

 private:
  struct State;
  explicit IoChannel(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace farblock::volume
