// A volume in this process's memory.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>

#include "block/extent_builder.h"
#include "block/image_format.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/file.h"
#include "os/memory/mapping.h"
#include "os/random.h"
#include "os/text/units.h"
#include "volume/blocking_executor.h"
#include "volume/io_channel.h"
#include "volume/kinds.h"
#include "volume/ram/growing_memory.h"
#include "volume/ram/page_extents.h"
#include "volume/ram/ram_budget.h"
#include "volume/segment_cursor.h"

namespace farblock::volume {
namespace {

// Up to this, writing zeros is quicker than waking a thread, and splits no huge page.
constexpr std::uint64_t kMaxInlineZeroBytes = 64 * kKiB;

class RamVolume final : public Volume {
 public:
  RamVolume(const Info& info, std::unique_ptr<RamReservation> reservation,
            std::unique_ptr<GrowingMemory> memory,
            const std::shared_ptr<BlockingExecutor::Pool>& pool)
      : info_(info),
        reservation_(std::move(reservation)),
        memory_(std::move(memory)),
        executor_(pool, BlockingExecutor::kBatched, [this](RequestList requests) {
          while (Request* request = requests.try_pop()) {
            clear(*request);
            request->channel->post_completion(*request, Errc::kOk);
          }
        }) {}

  [[nodiscard]] const Info& info() const override { return info_; }
  [[nodiscard]] DirectAccess direct_access() override { return {.memory = memory_->bytes()}; }
  [[nodiscard]] std::uint64_t size_bytes() const override { return memory_->bytes().size(); }

  [[nodiscard]] std::string storage_name() const override { return "RAM"; }

  Result<> grow(std::uint64_t wanted_bytes) override {
    const std::lock_guard lock(pages_mutex_);
    FARBLOCK_TRY(check_growth(info_, size_bytes(), wanted_bytes));
    FARBLOCK_TRY(reservation_->resize(wanted_bytes));
    Result<> grown = memory_->grow(wanted_bytes);
    if (!grown) FARBLOCK_TRY(reservation_->resize(size_bytes()));
    return grown;
  }

  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override {
    const Bytes memory(data_, range.offset_bytes + range.length_bytes);
    const auto pages = PageExtents::open();
    block::ExtentBuilder map(range, info_.block_size_bytes, max_extents);
    for (std::uint64_t offset = range.offset_bytes; !map.done();) {
      const std::lock_guard lock(pages_mutex_);
      const auto part = pages ? pages->find(memory, offset) : std::nullopt;
      if (!part) return Volume::extents(range, max_extents);
      for (const auto& [start, length] : part->data) map.add_data(start, start + length);
      offset = part->end_bytes;
      map.add_zeros_until(offset);
    }
    return map.take();
  }

  [[nodiscard]] std::optional<std::uint64_t> used_bytes() override {
    constexpr std::size_t kExtentsAtOnce = 4096;
    if (!PageExtents::open()) return std::nullopt;
    const std::uint64_t size = size_bytes();
    std::uint64_t used = 0;
    for (std::uint64_t offset = 0; offset < size;) {
      const auto map = extents({offset, size - offset}, kExtentsAtOnce);
      if (!map) return std::nullopt;
      for (const block::Extent& extent : map->data) used += extent.length_bytes;
      offset = map->end_bytes;
    }
    return used;
  }

  // Its whole size is set aside for it.
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() override {
    const auto used = used_bytes();
    return used ? std::optional(size_bytes() - *used) : std::nullopt;
  }

  void keep_pages() override {
    const std::lock_guard lock(pages_mutex_);
    keeps_pages_ = true;
  }

  void execute(Request& request) override {
    switch (request.operation) {
      case block::Op::kRead: SegmentCursor(request.segments).fill_from(range_of(request)); break;
      case block::Op::kWrite: SegmentCursor(request.segments).copy_to(range_of(request)); break;
      case block::Op::kFlush: break;
      case block::Op::kDiscard: return executor_.add(request);
      case block::Op::kWriteZeroes:
        if (request.length_bytes > kMaxInlineZeroBytes) return executor_.add(request);
        std::memset(range_of(request).data(), 0, request.length_bytes);
        break;
    }
    request.channel->complete(request, Errc::kOk);
  }

 private:
  [[nodiscard]] std::span<std::byte> range_of(const Request& request) const {
    return {data_ + request.offset_bytes, request.length_bytes};
  }

  // Freed pages read as zeros.
  bool free_pages(std::uint64_t start, std::uint64_t end) {
    const std::lock_guard lock(pages_mutex_);
    return start < end && !keeps_pages_ && madvise(data_ + start, end - start, MADV_DONTNEED) == 0;
  }

  void clear(const Request& request) {
    const std::uint64_t start = request.offset_bytes;
    const std::uint64_t end = start + request.length_bytes;
    const std::uint64_t pages_start = round_up(start, os::page_bytes());
    const std::uint64_t pages_end = round_down(end, os::page_bytes());
    const bool freed = free_pages(pages_start, pages_end);
    if (request.operation == block::Op::kDiscard) return;
    if (freed) {
      std::memset(data_ + start, 0, pages_start - start);
      std::memset(data_ + pages_end, 0, end - pages_end);
    } else {
      std::memset(data_ + start, 0, end - start);
    }
  }

  const Info info_;
  const std::unique_ptr<RamReservation> reservation_;
  const std::unique_ptr<GrowingMemory> memory_;
  std::byte* const data_ = memory_->bytes().data();
  std::mutex pages_mutex_;
  bool keeps_pages_ = false;
  BlockingExecutor executor_;
};

Result<> load_initial_content(const Spec& spec, std::span<std::byte> memory) {
  const std::string& path = spec.path;
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return fail_errno("cannot open {}", path);
  std::byte beyond{};
  const ssize_t got = os::read_up_to(file.get(), memory.data(), memory.size());
  const ssize_t more =
      std::cmp_equal(got, memory.size()) ? os::read_up_to(file.get(), &beyond, 1) : 0;
  if (got < 0 || more < 0) return fail_errno("cannot read {}", path);
  if (more != 0) {
    return fail(Errc::kInvalidArgument,
                "{} is longer than the volume's {} bytes; give the volume more blocks", path,
                memory.size());
  }
  if (spec.raw) return {};
  const std::string_view content = text_of(memory.first(got));
  const Result<> raw = check_raw(block::image_format(content, content), path);
  return raw ? raw : fail(raw.error(), "cannot load {}", path);
}

}  // namespace

Result<std::shared_ptr<Volume>> open_ram(const Spec& spec) {
  auto reservation = std::make_unique<RamReservation>();
  FARBLOCK_TRY(reservation->resize(spec.size_bytes.value_or(0)));
  auto memory = GrowingMemory::create(spec.size_bytes.value_or(0));
  FARBLOCK_TRY(memory);
  if (!spec.path.empty()) FARBLOCK_TRY(load_initial_content(spec, (*memory)->bytes()));
  const Info info{.size_bytes = (*memory)->bytes().size(),
                  .block_size_bytes = spec.block_size_bytes,
                  .read_only = spec.read_only,
                  .shared = spec.shared,
                  .is_ram = true,
                  .identity = os::random_id()};
  const auto pool = BlockingExecutor::shared_pool();
  FARBLOCK_TRY(pool);
  return std::make_shared<RamVolume>(info, std::move(reservation), std::move(*memory), *pool);
}

}  // namespace farblock::volume
