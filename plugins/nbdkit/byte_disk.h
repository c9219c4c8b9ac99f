// A Disk that takes requests at any byte offset and length, as NBD clients send them by default.
#pragma once

#include <farblock/disk.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>

#include "shared_queue.h"

namespace farblock::nbd {

/// Part of a block is changed by reading the block and writing it back, while no other change is
/// under way. That could undo the write of another client, so a volume that may have several
/// writers refuses it with kInvalidArgument. Thread: any; every call blocks.
class ByteDisk {
 public:
  static Result<std::unique_ptr<ByteDisk>> open(Disk disk, bool writable);
  ByteDisk(Disk disk, std::unique_ptr<SharedQueue> queue, bool writable);

  [[nodiscard]] bool writable() const { return writable_; }
  [[nodiscard]] std::uint32_t block_size_bytes() const { return block_size_bytes_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return disk_.info().size_bytes; }
  /// Returns the block size if part of a block cannot be changed, and otherwise 1.
  [[nodiscard]] std::uint32_t alignment_bytes() const;
  /// Whether no other client can change the volume.
  [[nodiscard]] bool is_only_writer() const { return writable_ && alignment_bytes() == 1; }
  [[nodiscard]] bool has_failed() const { return disk_.failure().has_value(); }
  /// Rises before each call that changes the volume returns, whether it succeeds or not.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }

  Result<> read(std::uint64_t offset_bytes, std::span<std::byte> data);
  Result<> write(std::uint64_t offset_bytes, std::span<const std::byte> data, IoOptions options);
  Result<> write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes, IoOptions options);
  /// Discards only the whole blocks inside the range.
  Result<> discard(std::uint64_t offset_bytes, std::uint64_t size_bytes);
  Result<> flush() { return disk_.flush(); }
  Result<WriteMark> write_mark() { return disk_.write_mark(); }
  /// Takes only whole blocks.
  Result<ExtentMap> extents(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
    return disk_.extents(offset_bytes, size_bytes);
  }

 private:
  [[nodiscard]] bool fits_queue(std::size_t size_bytes) const {
    return queue_ != nullptr && size_bytes <= queue_->max_request_bytes();
  }
  Result<> count_change(Result<> outcome) {
    ++changes_;
    return outcome;
  }
  Result<> check_alignment(std::uint64_t offset_bytes, std::uint64_t size_bytes) const;
  Result<> read_blocks(std::uint64_t offset_bytes, std::span<std::byte> data);
  Result<> write_blocks(std::uint64_t offset_bytes, std::span<const std::byte> data,
                        IoOptions options);
  Result<> read_part(std::uint64_t offset_bytes, std::span<std::byte> data);
  Result<> write_part(std::uint64_t offset_bytes, std::span<const std::byte> data,
                      IoOptions options);
  std::shared_lock<std::shared_mutex> lock_for_whole_blocks();

  Disk disk_;
  const std::unique_ptr<SharedQueue> queue_;  // Null if the disk allows only one queue.
  const bool writable_;
  const std::uint32_t block_size_bytes_ = disk_.info().block_size_bytes;
  std::atomic<std::uint64_t> changes_ = 0;
  std::shared_mutex block_mutex_;  // Held exclusively to change part of a block.
  std::mutex fairness_mutex_;      // Keeps whole-block writes from starving such a change.
};

}  // namespace farblock::nbd
