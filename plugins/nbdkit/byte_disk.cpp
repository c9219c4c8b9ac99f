#include "byte_disk.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "os/error.h"

namespace farblock::nbd {
namespace {

struct Piece {
  std::uint64_t offset_bytes;  // On the disk.
  std::uint64_t skip_bytes;    // From the start of the range.
  std::uint64_t size_bytes;
  bool whole_blocks;  // Otherwise it lies within one block.
};

// Calls `each` with the range's pieces, three at most, until one fails.
template <typename Each>
Result<> for_pieces(std::uint64_t offset_bytes, std::uint64_t size_bytes, std::uint64_t block_bytes,
                    const Each& each) {
  for (std::uint64_t done = 0; done < size_bytes;) {
    const std::uint64_t left = size_bytes - done;
    const std::uint64_t into_block = (offset_bytes + done) % block_bytes;
    const bool whole = into_block == 0 && left >= block_bytes;
    const std::uint64_t size =
        whole ? left - left % block_bytes : std::min(left, block_bytes - into_block);
    FARBLOCK_TRY(each(Piece{offset_bytes + done, done, size, whole}));
    done += size;
  }
  return {};
}

Result<> with_context(Errc status, const char* verb, std::size_t size_bytes,
                      std::uint64_t offset_bytes) {
  if (status == Errc::kOk) return {};
  return fail(status, "cannot {} {} bytes at offset {}: {}", verb, size_bytes, offset_bytes,
              describe(status));
}

}  // namespace

Result<std::unique_ptr<ByteDisk>> ByteDisk::open(Disk disk, bool writable) {
  Result<std::unique_ptr<SharedQueue>> queue;
  // The blocking calls need a queue too.
  if (disk.info().max_queues != 1) queue = SharedQueue::open(disk);
  FARBLOCK_TRY(queue);
  return std::make_unique<ByteDisk>(std::move(disk), std::move(*queue), writable);
}

ByteDisk::ByteDisk(Disk disk, std::unique_ptr<SharedQueue> queue, bool writable)
    : disk_(std::move(disk)), queue_(std::move(queue)), writable_(writable) {}

// A vhost-user-blk server does not say whether its volume is shared.
std::uint32_t ByteDisk::alignment_bytes() const {
  const DiskInfo info = disk_.info();
  return writable_ && (info.shared || info.transport == "vhost") ? block_size_bytes_ : 1;
}

Result<> ByteDisk::check_alignment(std::uint64_t offset_bytes, std::uint64_t size_bytes) const {
  const bool whole_blocks =
      offset_bytes % block_size_bytes_ == 0 && size_bytes % block_size_bytes_ == 0;
  if (whole_blocks || alignment_bytes() == 1) return {};
  return fail(Errc::kInvalidArgument,
              "cannot write part of a block of a volume that may be shared; have the client use "
              "blocks of {} bytes",
              block_size_bytes_);
}

Result<> ByteDisk::read(std::uint64_t offset_bytes, std::span<std::byte> data) {
  return for_pieces(offset_bytes, data.size(), block_size_bytes_, [&](const Piece& piece) {
    const auto part = data.subspan(piece.skip_bytes, piece.size_bytes);
    return piece.whole_blocks ? read_blocks(piece.offset_bytes, part)
                              : read_part(piece.offset_bytes, part);
  });
}

Result<> ByteDisk::write(std::uint64_t offset_bytes, std::span<const std::byte> data,
                         IoOptions options) {
  FARBLOCK_TRY(check_alignment(offset_bytes, data.size()));
  return count_change(
      for_pieces(offset_bytes, data.size(), block_size_bytes_, [&](const Piece& piece) {
        const auto part = data.subspan(piece.skip_bytes, piece.size_bytes);
        if (!piece.whole_blocks) return write_part(piece.offset_bytes, part, options);
        const auto lock = lock_for_whole_blocks();
        return write_blocks(piece.offset_bytes, part, options);
      }));
}

Result<> ByteDisk::write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes,
                                IoOptions options) {
  FARBLOCK_TRY(check_alignment(offset_bytes, size_bytes));
  return count_change(
      for_pieces(offset_bytes, size_bytes, block_size_bytes_, [&](const Piece& piece) {
        if (!piece.whole_blocks) {
          return write_part(piece.offset_bytes, std::vector<std::byte>(piece.size_bytes),
                            {.force_unit_access = options.force_unit_access});
        }
        const auto lock = lock_for_whole_blocks();
        return disk_.write_zeroes(piece.offset_bytes, piece.size_bytes, options);
      }));
}

// Needs no lock: whatever a change beside it puts back, the range's content is undefined.
Result<> ByteDisk::discard(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  return count_change(
      for_pieces(offset_bytes, size_bytes, block_size_bytes_, [&](const Piece& piece) {
        return piece.whole_blocks ? disk_.discard(piece.offset_bytes, piece.size_bytes)
                                  : Result<>{};
      }));
}

Result<> ByteDisk::read_blocks(std::uint64_t offset_bytes, std::span<std::byte> data) {
  if (!fits_queue(data.size())) return disk_.read(offset_bytes, data);
  return with_context(queue_->read(offset_bytes, data), "read", data.size(), offset_bytes);
}

Result<> ByteDisk::write_blocks(std::uint64_t offset_bytes, std::span<const std::byte> data,
                                IoOptions options) {
  if (!fits_queue(data.size())) return disk_.write(offset_bytes, data, options);
  return with_context(queue_->write(offset_bytes, data, options), "write", data.size(),
                      offset_bytes);
}

Result<> ByteDisk::read_part(std::uint64_t offset_bytes, std::span<std::byte> data) {
  const std::size_t into_block = offset_bytes % block_size_bytes_;
  std::vector<std::byte> block(block_size_bytes_);
  FARBLOCK_TRY(read_blocks(offset_bytes - into_block, block));
  std::copy_n(block.data() + into_block, data.size(), data.data());
  return {};
}

Result<> ByteDisk::write_part(std::uint64_t offset_bytes, std::span<const std::byte> data,
                              IoOptions options) {
  const std::size_t into_block = offset_bytes % block_size_bytes_;
  std::vector<std::byte> block(block_size_bytes_);
  const std::lock_guard fairness(fairness_mutex_);
  const std::lock_guard exclusive(block_mutex_);
  FARBLOCK_TRY(read_blocks(offset_bytes - into_block, block));
  std::copy_n(data.data(), data.size(), block.data() + into_block);
  return write_blocks(offset_bytes - into_block, block, options);
}

std::shared_lock<std::shared_mutex> ByteDisk::lock_for_whole_blocks() {
  const std::lock_guard fairness(fairness_mutex_);
  return std::shared_lock(block_mutex_);
}

}  // namespace farblock::nbd
