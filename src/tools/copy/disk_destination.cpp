// A disk as the destination of a copy.
#include <algorithm>
#include <bit>
#include <cstring>

#include "block/write_history.h"
#include "farblock/volumes.h"
#include "initiator/address.h"
#include "os/bytes.h"
#include "os/text/shell.h"
#include "tools/copy/copy_end.h"
#include "tools/copy/disk_queues.h"
#include "tools/copy/extent_reader.h"
#include "tools/open_disk.h"

namespace farblock::tools {
namespace {

using block::Op;

class DiskDestination final : public CopyDestination {
 public:
  /// Nothing is written after `end_bytes`.
  DiskDestination(std::string address, Disk disk, std::byte* spare, std::uint64_t end_bytes)
      : queues_(std::move(address), std::move(disk)),
        end_bytes_(end_bytes),
        last_block_(spare),
        zeros_(spare + kChunkUnitBytes, kChunkBytes - kChunkUnitBytes) {}

  Result<> connect(const ChunkMemory& memory) { return queues_.connect(memory); }

  Result<> start(Chunk& chunk) override {
    FARBLOCK_TRY(write_behind());
    queues_.begin(chunk);
    Chunk blocks = chunk;
    blocks.size_bytes = round_up(chunk.size_bytes, block_bytes_);
    if (blocks.size_bytes != chunk.size_bytes) FARBLOCK_TRY(complete_last_block(chunk));
    FARBLOCK_TRY(for_each_run(blocks, block_bytes_, [&](const Run& run) {
      return run.data == nullptr ? clear(run, chunk) : queues_.start(Op::kWrite, run, chunk);
    }));
    unflushed_bytes_ += chunk.read_bytes;
    queues_.submit();
    return {};
  }
  Result<bool> finish(const Chunk& chunk, int wake_fd) override {
    return queues_.finish(chunk, wake_fd);
  }
  Result<bool> settle(int wake_fd) override { return queues_.settle(wake_fd); }
  [[nodiscard]] std::size_t depth() const override { return kBaseSlots + extra_slots(); }
  [[nodiscard]] std::size_t extra_slots() const override { return queues_.extra_slots(); }
  [[nodiscard]] std::optional<std::uint64_t> size_bytes() const override {
    return queues_.info().size_bytes;
  }
  // The rest of the last block is read and written back, which could undo another client's write.
  [[nodiscard]] Result<> check_end(std::uint64_t size_bytes) const override {
    if (!queues_.info().shared || size_bytes % block_bytes_ == 0) return {};
    return fail(Errc::kUnsupported,
                "a shared volume takes only whole blocks, and the source has {} bytes; pad it to "
                "a multiple of {}",
                size_bytes, block_bytes_);
  }
  Result<> commit(std::uint64_t /*size_bytes*/) override {
    FARBLOCK_TRY(settle(-1));
    return queues_.perform(Op::kFlush, {});
  }

 private:
  static constexpr std::uint64_t kWriteBehindBytes = 32 * kMiB;

  /// Has the storage work during the copy, and not only in the final flush.
  Result<> write_behind() {
    if (unflushed_bytes_ < kWriteBehindBytes || queues_.info().in_ram) return {};
    const auto started = queues_.start_flush();
    FARBLOCK_TRY(started);
    if (*started) unflushed_bytes_ = 0;
    return {};
  }

  /// Fills the rest of the chunk's last block with what the disk holds there.
  Result<> complete_last_block(const Chunk& chunk) {
    const std::size_t used = chunk.size_bytes % block_bytes_;
    FARBLOCK_TRY(queues_.perform(
        Op::kRead, {chunk.offset_bytes + chunk.size_bytes - used, block_bytes_, last_block_}));
    std::memcpy(chunk.data + chunk.size_bytes, last_block_ + used, block_bytes_ - used);
    return {};
  }

  /// Makes a run read as zeros. It leaves alone the disk's holes at the run's start, and long ones.
  Result<> clear(const Run& run, const Chunk& chunk) {
    std::uint64_t at = run.offset_bytes;
    const std::uint64_t end = at + run.size_bytes;
    if (!extents_) FARBLOCK_TRY(begin_clearing(at, end));
    while (at < end) {
      // For a short run, a write-zeroes costs less than waiting for the extents.
      const auto data = end - at < kChunkBytes ? extents_->next_known_data(at, end)
                                               : extents_->next_data(at, end);
      if (!data) return fail(data.error(), "cannot find the data of {}", queues_.address());
      at = data->offset_bytes;
      const std::uint64_t size_bytes = std::min(end - at, DiskQueues::kMaxZeroingRequestBytes);
      if (size_bytes != 0) FARBLOCK_TRY(start_zeros({at, size_bytes, nullptr}, chunk));
      at += size_bytes;
    }
    return {};
  }

  /// Zeroes the start of the first run whatever it holds, and moves `at` past that. This finds out
  /// whether the disk has write-zeroes, which virtio-blk leaves optional. And a hole may not be
  /// durable yet: after this write, the flush fails if the target's host restarts meanwhile.
  Result<> begin_clearing(std::uint64_t& at, std::uint64_t end) {
    const std::uint64_t size_bytes = std::min(end - at, kMiB);
    Result<> tried = queues_.perform(Op::kWriteZeroes, {at, size_bytes, nullptr});
    if (!tried && tried.error().code != Errc::kUnsupported) return tried;
    can_zero_ = tried.has_value();
    if (can_zero_) at += size_bytes;
    return assign(extents_, ExtentReader::create(queues_.disk(), at, end_bytes_));
  }

  Result<> start_zeros(const Run& run, const Chunk& chunk) {
    if (can_zero_) return queues_.start(Op::kWriteZeroes, run, chunk);
    for (std::uint64_t done = 0; done < run.size_bytes; done += zeros_.size()) {
      const std::uint64_t size = std::min<std::uint64_t>(zeros_.size(), run.size_bytes - done);
      FARBLOCK_TRY(
          queues_.start(Op::kWrite, {run.offset_bytes + done, size, zeros_.data()}, chunk));
    }
    return {};
  }

  DiskQueues queues_;
  const std::size_t block_bytes_ = queues_.info().block_size_bytes;
  const std::uint64_t end_bytes_;
  std::byte* const last_block_;
  const Bytes zeros_;
  std::unique_ptr<ExtentReader> extents_;  // From the first run of zeros on.
  bool can_zero_ = false;
  std::uint64_t unflushed_bytes_ = 0;
};

/// Two volumes may have been given one `id=`, but then they count their writes apart. Only an image
/// that several targets serve has no counter.
bool is_same_volume(const WriteMark& first, const WriteMark& second) {
  const auto one = std::bit_cast<block::WriteMark>(first);
  const auto other = std::bit_cast<block::WriteMark>(second);
  return one.identity != 0 && one.identity == other.identity &&
         (one.counter == other.counter || one.counter == 0 || other.counter == 0);
}

Result<> check_not_source(const std::string& address, Disk& disk, const CopySource& source) {
  const std::optional<WriteMark> source_mark = source.first_mark();
  if (!source_mark || source.size_bytes() != disk.info().size_bytes) return {};
  const auto mark = disk.write_mark();
  FARBLOCK_TRY(mark);
  if (!is_same_volume(*source_mark, *mark)) return {};
  return fail(Errc::kInvalidArgument,
              "the source and {} are the same volume; name another destination", address);
}

/// Adds the command that makes a missing volume, if its target has a pool.
Failure explain_missing(const Error& cause, const std::string& address, const DiskOptions& options,
                        std::optional<std::uint64_t> size_bytes) {
  const std::vector<std::string> paths = split_at_commas(address);
  const auto first = initiator::DiskAddress::parse(paths.front());
  if (!first || first->volume.empty()) return fail(cause);
  const auto pool = pool_info(paths, options);
  if (!pool) return fail(cause);
  // A manager's list also has the pool's volumes that its key may not use.
  if (const auto listed = list_volumes(paths, options); listed && !listed->empty()) {
    return fail(Errc::kAccessDenied,
                "{} exists, but this key is not among its writers; use a key that is, or add this "
                "one in the volume's settings",
                address);
  }
  return fail(cause.code, "{}; {} first run: farblock create {} --size {}", cause.message,
              pool->may_manage
                  ? "a copy makes no volume, so"
                  : "if it exists, use a key among its writers, and otherwise have a manager",
              os::shell_word(address),
              size_bytes ? std::to_string(round_up(*size_bytes, 4 * kKiB)) : "SIZE");
}

}  // namespace

Result<std::unique_ptr<CopyDestination>> open_disk_destination(const std::string& address,
                                                               DiskOptions options,
                                                               const ChunkMemory& memory,
                                                               const CopySource& source,
                                                               const FitCheck& fits) {
  options.writable = true;
  auto disk = open_disk(address, options, [&](Disk& opened) -> Result<> {
    FARBLOCK_TRY(check_block_size(address, opened.info()));
    FARBLOCK_TRY(fits(opened.info().size_bytes));
    return check_not_source(address, opened, source);
  });
  if (!disk && disk.error().code == Errc::kNotFound) {
    return explain_missing(disk.error(), address, options, source.size_bytes());
  }
  FARBLOCK_TRY(disk);
  const DiskInfo info = disk->info();
  const std::uint64_t end_bytes =
      round_up(source.size_bytes().value_or(info.size_bytes), info.block_size_bytes);
  auto destination =
      std::make_unique<DiskDestination>(address, std::move(*disk), memory.spare(), end_bytes);
  FARBLOCK_TRY(destination->connect(memory));
  return destination;
}

}  // namespace farblock::tools
