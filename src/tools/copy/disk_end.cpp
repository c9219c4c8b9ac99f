// A disk as either end of a copy.
#include <algorithm>
#include <array>
#include <cstring>

#include "block/op.h"
#include "os/bytes.h"
#include "tools/copy/copy_end.h"
#include "tools/open_disk.h"

namespace farblock::tools {
namespace {

constexpr std::uint32_t kQueueDepth = 64;
constexpr std::size_t kSpareSlot = kChunkSlots;

using block::Op;

/// Runs requests of any length and number, and counts them by slot. All use one queue, because a
/// vhost-user-blk server may have no second one for the disk's blocking calls.
class DiskQueue {
 public:
  static Result<DiskQueue> open(const std::string& address, const DiskOptions& options,
                                const ChunkMemory& memory, const FitCheck& fits = {}) {
    auto disk = open_disk(address, options, [&](const DiskInfo& info) -> Result<> {
      const bool suits_chunks = kChunkUnitBytes % info.block_size_bytes == 0;
      if (suits_chunks) return fits ? fits(info.size_bytes) : Result<>();
      return fail(Errc::kUnsupported, "{} has blocks of {} bytes; only powers of two up to {} work",
                  address, info.block_size_bytes, kChunkUnitBytes);
    });
    FARBLOCK_TRY(disk);
    auto buffer = disk->register_memory(memory.mapping.bytes(), memory.fd.get());
    FARBLOCK_TRY(buffer);
    auto queue = disk->open_queue(std::min(kQueueDepth, disk->info().max_depth));
    FARBLOCK_TRY(queue);
    return DiskQueue(address, std::move(*disk), std::move(*buffer), std::move(*queue));
  }

  Result<WriteMark> write_mark() { return disk_.write_mark(); }
  [[nodiscard]] const DiskInfo& info() const { return info_; }

  Result<> start(Op op, Run run, std::size_t slot) {
    const std::uint64_t max_bytes =
        run.data == nullptr ? run.size_bytes
                            : round_down(info_.max_request_bytes, info_.block_size_bytes);
    do {
      const Run part{run.offset_bytes, std::min(run.size_bytes, max_bytes), run.data};
      Errc status = Errc::kOk;
      while ((status = post(op, part, slot)) == Errc::kQueueFull) FARBLOCK_TRY(take_completions());
      if (status != Errc::kOk) return failure(op, status);
      ++pending_[slot];
      run.offset_bytes += part.size_bytes;
      run.size_bytes -= part.size_bytes;
      if (run.data != nullptr) run.data += part.size_bytes;
    } while (run.size_bytes > 0);
    return {};
  }

  void submit() { queue_.submit(); }

  Result<> finish(std::size_t slot) {
    while (pending_[slot] > 0) FARBLOCK_TRY(take_completions());
    return {};
  }

  Result<> perform(Op op, const Run& run) {
    FARBLOCK_TRY(start(op, run, kSpareSlot));
    return finish(kSpareSlot);
  }

 private:
  DiskQueue(std::string address, Disk disk, Buffer buffer, Queue queue)
      : address_(std::move(address)),
        disk_(std::move(disk)),
        buffer_(std::move(buffer)),
        queue_(std::move(queue)) {}

  Errc post(Op op, const Run& run, std::size_t slot) {
    const std::uint64_t tag = slot * block::kOpCount + index_of(op);
    if (op == Op::kFlush) return queue_.flush(tag);
    if (op == Op::kWriteZeroes) {
      return queue_.write_zeroes(run.offset_bytes, run.size_bytes, tag, {.unmap = true});
    }
    const Segment segment = buffer_.segment(run.data - buffer_.data(), run.size_bytes);
    return op == Op::kWrite ? queue_.write(run.offset_bytes, segment, tag)
                            : queue_.read(run.offset_bytes, segment, tag);
  }

  Result<> take_completions() {
    std::array<IoCompletion, kQueueDepth> completions;
    const std::size_t count = queue_.wait(completions, std::chrono::seconds(1));
    Result<> outcome;
    for (const auto& [tag, status] : std::span(completions).first(count)) {
      --pending_[tag / block::kOpCount];
      if (status != Errc::kOk && outcome)
        outcome = failure(static_cast<Op>(tag % block::kOpCount), status);
    }
    return outcome;
  }

  [[nodiscard]] Failure failure(Op op, Errc status) const {
    constexpr std::array kWords{"read", "write", "flush", "discard", "write zeros to"};
    return fail(status == Errc::kUnsupported ? status : Errc::kIo, "cannot {} {}: {}{}",
                kWords[index_of(op)], address_, describe(status),
                status == Errc::kIo ? " (the server's log has the cause)" : "");
  }

  std::string address_;
  Disk disk_;
  DiskInfo info_ = disk_.info();
  Buffer buffer_;
  Queue queue_;
  std::array<std::uint32_t, kChunkSlots + 1> pending_{};
};

class DiskSource final : public CopySource {
 public:
  DiskSource(DiskQueue queue, const WriteMark& first_mark)
      : disk_queue_(std::move(queue)), first_mark_(first_mark) {}

  Result<> start(Chunk& chunk) override {
    chunk.offset_bytes = next_bytes_;
    chunk.size_bytes =
        std::min<std::uint64_t>(kChunkBytes, disk_queue_.info().size_bytes - next_bytes_);
    if (chunk.size_bytes == 0) return {};
    next_bytes_ += chunk.size_bytes;
    return disk_queue_.start(Op::kRead, {chunk.offset_bytes, chunk.size_bytes, chunk.data},
                             chunk.slot);
  }
  Result<> finish(const Chunk& chunk) override {
    disk_queue_.submit();
    return disk_queue_.finish(chunk.slot);
  }
  [[nodiscard]] std::size_t depth() const override { return kChunkSlots; }
  [[nodiscard]] std::optional<std::uint64_t> size_bytes() const override {
    return disk_queue_.info().size_bytes;
  }
  Result<Written> written() override {
    const auto mark = disk_queue_.write_mark();
    FARBLOCK_TRY(mark);
    return written_between(first_mark_, *mark);
  }
  void rewind() override { next_bytes_ = 0; }

 private:
  DiskQueue disk_queue_;
  WriteMark first_mark_;
  std::uint64_t next_bytes_ = 0;
};

class DiskDestination final : public CopyDestination {
 public:
  DiskDestination(DiskQueue queue, std::byte* spare)
      : disk_queue_(std::move(queue)),
        last_block_(spare),
        zeros_(spare + kChunkUnitBytes, kChunkBytes - kChunkUnitBytes) {}

  Result<> start(Chunk& chunk) override {
    Chunk blocks = chunk;
    blocks.size_bytes = round_up(chunk.size_bytes, block_bytes_);
    if (blocks.size_bytes != chunk.size_bytes) FARBLOCK_TRY(complete_last_block(chunk));
    FARBLOCK_TRY(for_each_run(blocks, block_bytes_, [&](const Run& run) {
      return run.data == nullptr ? start_zeros(run, chunk.slot)
                                 : disk_queue_.start(Op::kWrite, run, chunk.slot);
    }));
    disk_queue_.submit();
    return {};
  }
  Result<> finish(const Chunk& chunk) override { return disk_queue_.finish(chunk.slot); }
  [[nodiscard]] std::size_t depth() const override { return kChunkSlots; }
  [[nodiscard]] std::optional<std::uint64_t> size_bytes() const override {
    return disk_queue_.info().size_bytes;
  }
  // The rest of the last block is read and written back, which could undo another client's write.
  [[nodiscard]] Result<> check_end(std::uint64_t size_bytes) const override {
    if (!disk_queue_.info().shared || size_bytes % block_bytes_ == 0) return {};
    return fail(Errc::kUnsupported,
                "a shared volume takes only whole blocks, and the source has {} bytes; pad it to "
                "a multiple of {}",
                size_bytes, block_bytes_);
  }
  Result<> commit(std::uint64_t /*size_bytes*/) override {
    return disk_queue_.perform(Op::kFlush, {});
  }

 private:
  /// Fills the rest of the chunk's last block with what the disk holds there.
  Result<> complete_last_block(const Chunk& chunk) {
    const std::size_t used = chunk.size_bytes % block_bytes_;
    FARBLOCK_TRY(disk_queue_.perform(
        Op::kRead, {chunk.offset_bytes + chunk.size_bytes - used, block_bytes_, last_block_}));
    std::memcpy(chunk.data + chunk.size_bytes, last_block_ + used, block_bytes_ - used);
    return {};
  }

  /// The first run finds out whether the disk has write-zeroes, which virtio-blk leaves optional.
  Result<> start_zeros(const Run& run, std::size_t slot) {
    if (!can_zero_) {
      Result<> tried = disk_queue_.perform(Op::kWriteZeroes, run);
      can_zero_ = tried || tried.error().code != Errc::kUnsupported;
      if (*can_zero_) return tried;
    }
    if (*can_zero_) return disk_queue_.start(Op::kWriteZeroes, run, slot);
    for (std::uint64_t done = 0; done < run.size_bytes; done += zeros_.size()) {
      const std::uint64_t size = std::min<std::uint64_t>(zeros_.size(), run.size_bytes - done);
      FARBLOCK_TRY(
          disk_queue_.start(Op::kWrite, {run.offset_bytes + done, size, zeros_.data()}, slot));
    }
    return {};
  }

  DiskQueue disk_queue_;
  std::size_t block_bytes_ = disk_queue_.info().block_size_bytes;
  std::byte* last_block_;
  Bytes zeros_;
  std::optional<bool> can_zero_;
};

}  // namespace

Result<std::unique_ptr<CopySource>> open_disk_source(const std::string& address,
                                                     DiskOptions options,
                                                     const ChunkMemory& memory) {
  options.writable = options.force = false;
  auto queue = DiskQueue::open(address, options, memory);
  FARBLOCK_TRY(queue);
  const auto mark = queue->write_mark();
  FARBLOCK_TRY(mark);
  return std::make_unique<DiskSource>(std::move(*queue), *mark);
}

Result<std::unique_ptr<CopyDestination>> open_disk_destination(const std::string& address,
                                                               DiskOptions options,
                                                               const ChunkMemory& memory,
                                                               const FitCheck& fits) {
  options.writable = true;
  auto queue = DiskQueue::open(address, options, memory, fits);
  FARBLOCK_TRY(queue);
  return std::make_unique<DiskDestination>(std::move(*queue), memory.slot(kSpareSlot));
}

}  // namespace farblock::tools
