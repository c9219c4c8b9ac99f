// The requests of a copy on one disk.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "block/op.h"
#include "farblock/disk.h"
#include "os/error.h"
#include "tools/copy/chunk.h"
#include "tools/copy/copy_window.h"

namespace farblock::tools {

/// Fails unless every chunk but the last is whole blocks of the disk.
Result<> check_block_size(const std::string& address, const DiskInfo& info);

/// Runs requests of any length and number, and counts them by slot.
///
/// A near disk gets one queue, since a vhost-user-blk server may have no second one. A distant
/// target on `tcp` gets several, because Linux sends at most 4 MiB on a connection in each round
/// trip; and it gets as many chunks as a CopyWindow allows. Thread: one at a time.
class DiskQueues {
 public:
  /// Storage may have to write the zeros. So that this stays within the I/O timeout, only a few
  /// requests of this size are in flight.
  static constexpr std::uint64_t kMaxZeroingRequestBytes = 256 * kMiB;

  DiskQueues(std::string address, Disk disk)
      : address_(std::move(address)), disk_(std::move(disk)) {}
  /// Call this before any request. `memory` must outlive this object.
  Result<> connect(const ChunkMemory& memory);

  Disk& disk() { return disk_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] const DiskInfo& info() const { return info_; }
  /// Thread: any.
  [[nodiscard]] std::size_t extra_slots() const { return window_ ? window_->extra_slots() : 0; }

  /// Call this for each chunk, before its requests.
  void begin(const Chunk& chunk);
  Result<> start(block::Op op, const Run& run, const Chunk& chunk) {
    return start(op, run, chunk.slot);
  }
  /// Sends the requests that were started.
  void submit();
  /// As CopyEnd::finish(). Like the calls below, it reports the failure of any request.
  Result<bool> finish(const Chunk& chunk, int wake_fd);

  /// Starts a flush that belongs to no chunk, unless an earlier one is running. Returns whether it
  /// did.
  Result<bool> start_flush();
  /// As CopyEnd::settle().
  Result<bool> settle(int wake_fd) { return wait_for(background_slot_, wake_fd); }
  /// Makes a request that belongs to no chunk, and waits for it.
  Result<> perform(block::Op op, const Run& run);

 private:
  struct Lane {
    Queue queue;
    std::uint32_t pending = 0;
    bool armed = false;  // It has nothing to do until its descriptor is readable.
    bool needs_submit = false;
  };
  struct Slot {
    std::uint32_t pending = 0;
    bool made_request = false;
  };

  void open_more_queues(Duration round_trip);
  void adopt_new_queues();
  void start_probe();
  [[nodiscard]] std::uint64_t max_request_bytes(block::Op op) const;
  Result<> start(block::Op op, Run run, std::size_t slot);
  Errc post(block::Op op, const Run& run, std::size_t slot);
  Result<bool> wait_for(std::size_t slot, int wake_fd);
  Result<bool> advance(int wake_fd);
  Result<std::size_t> take_completions(Lane& lane);
  [[nodiscard]] Failure failure(block::Op op, Errc status) const;

  const std::string address_;
  Disk disk_;
  const DiskInfo info_ = disk_.info();
  Buffer buffer_;
  std::size_t own_slot_ = 0;  // These two follow the slots of the chunks.
  std::size_t background_slot_ = 0;
  std::vector<Slot> slots_;
  std::uint64_t zeroing_mib_ = 0;     // In flight.
  std::optional<CopyWindow> window_;  // Only for a distant target.
  std::optional<TimePoint> probe_time_;
  std::vector<Lane> lanes_;

  std::mutex new_queues_mutex_;
  std::vector<Queue> new_queues_;
  std::vector<std::jthread> openers_;  // They end first.
};

}  // namespace farblock::tools
