// A disk as the source of a copy.
#include "tools/copy/copy_end.h"
#include "tools/copy/disk_queues.h"
#include "tools/copy/extent_reader.h"
#include "tools/open_disk.h"

namespace farblock::tools {
namespace {

class DiskSource final : public CopySource {
 public:
  DiskSource(std::string address, Disk disk, const WriteMark& first_mark,
             std::string why_no_snapshot)
      : queues_(std::move(address), std::move(disk)),
        first_mark_(first_mark),
        why_no_snapshot_(std::move(why_no_snapshot)) {}

  /// The first extents arrive while the queue connects.
  Result<> connect(const ChunkMemory& memory) {
    FARBLOCK_TRY(rewind());
    return queues_.connect(memory);
  }

  Result<> start(Chunk& chunk) override {
    const auto run = plan_chunk(*extents_, next_bytes_, queues_.info().size_bytes, chunk);
    if (!run) return fail(run.error(), "cannot find the data of {}", queues_.address());
    next_bytes_ += chunk.size_bytes;
    queues_.begin(chunk);
    if (run->size_bytes == 0) return {};
    const std::byte* const data = chunk.data + (run->offset_bytes - chunk.offset_bytes);
    return queues_.start(block::Op::kRead, {run->offset_bytes, run->size_bytes, data}, chunk);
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

  Result<Written> written() override {
    const auto mark = queues_.disk().write_mark();
    FARBLOCK_TRY(mark);
    return written_between(first_mark_, *mark);
  }
  [[nodiscard]] std::optional<WriteMark> first_mark() const override { return first_mark_; }
  [[nodiscard]] std::string why_no_snapshot() const override { return why_no_snapshot_; }

  // A write can fill a hole, so each pass asks for the extents, and only after the first mark.
  Result<> rewind() override {
    next_bytes_ = 0;
    return assign(extents_, ExtentReader::create(queues_.disk(), 0, queues_.info().size_bytes));
  }

 private:
  DiskQueues queues_;
  const WriteMark first_mark_;
  const std::string why_no_snapshot_;
  std::unique_ptr<ExtentReader> extents_;
  std::uint64_t next_bytes_ = 0;
};

/// Whether an open may have failed only for want of a snapshot.
bool concerns_snapshot(Errc code) {
  return code == Errc::kUnsupported || code == Errc::kNoSpace || code == Errc::kNoResources ||
         code == Errc::kIo;
}

}  // namespace

Result<std::unique_ptr<CopySource>> open_disk_source(const std::string& address,
                                                     DiskOptions options,
                                                     const ChunkMemory& memory) {
  options.writable = options.force = false;
  auto disk = open_disk(address, options);
  std::string why_no_snapshot;
  if (!disk && options.snapshot && concerns_snapshot(disk.error().code)) {
    why_no_snapshot = disk.error().message;
    options.snapshot = false;
    disk = open_disk(address, options);
  }
  FARBLOCK_TRY(disk);
  FARBLOCK_TRY(check_block_size(address, disk->info()));
  const auto mark = disk->write_mark();
  FARBLOCK_TRY(mark);
  auto source =
      std::make_unique<DiskSource>(address, std::move(*disk), *mark, std::move(why_no_snapshot));
  FARBLOCK_TRY(source->connect(memory));
  return source;
}

}  // namespace farblock::tools
