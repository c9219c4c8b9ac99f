#include "fabric/core/batch.h"

#include <algorithm>

namespace farblock::fabric::detail {
namespace {

Errc check_range(const BatchRange& range, Access wanted, const DomainState& domain) {
  const Slice& local = range.local;
  const bool valid =
      local.size_bytes != 0 ? domain.has_registered(local) : total_size({&local, 1}).has_value();
  if (!valid || range.region == nullptr) return Errc::kInvalidArgument;
  if (!allows(range.region->access, wanted)) return Errc::kAccessDenied;
  return within(range.offset_bytes, local.size_bytes, range.region->size_bytes) ? Errc::kOk
                                                                                : Errc::kOutOfRange;
}

bool continues(const BatchRange& earlier, const BatchRange& later) {
  return earlier.offset_bytes + earlier.local.size_bytes == later.offset_bytes &&
         earlier.local.data + earlier.local.size_bytes == later.local.data &&
         earlier.local.region == later.local.region;
}

}  // namespace

Errc Batch::assign(std::span<const BatchRange> list, Access wanted, const DomainState& domain) {
  if (list.size() > kMaxBatchRanges) return Errc::kInvalidArgument;
  if (ranges_.size() < list.size()) ranges_.resize(list.size());
  runs_.clear();
  awaited_.clear();
  next_run_ = framed_bytes = 0;
  has_begun_ = false;

  BatchRange* const kept = ranges_.data();
  std::uint32_t count = 0;
  std::uint64_t total_bytes = 0;
  Run* run = nullptr;
  for (const BatchRange& range : list) {
    if (const Errc status = check_range(range, wanted, domain); status != Errc::kOk) return status;
    const std::size_t size_bytes = range.local.size_bytes;
    if (size_bytes == 0) continue;
    if (!within(total_bytes, size_bytes, kMaxTransferBytes)) return Errc::kInvalidArgument;
    total_bytes += size_bytes;
    const bool usable = registration_of(range.local)->usable_locally;
    if (run == nullptr || run->region != range.region->key || run->usable_locally != usable) {
      run = &runs_.emplace_back(Run{range.region->key, nullptr, 0, count, count, usable});
      kept[count++] = range;
    } else if (continues(kept[count - 1], range)) {
      kept[count - 1].local.size_bytes += size_bytes;
    } else {
      kept[count++] = range;
    }
    run->end = count;
    run->end_bytes = std::max(run->end_bytes, range.offset_bytes + size_bytes);
  }
  size_bytes_ = total_bytes;
  return Errc::kOk;
}

void Batch::acquire_rkeys(RkeyCache& rkeys) {
  for (Run& run : runs_) run.rkey = &rkeys.acquire(run.region);
}

// It takes the caller's list, because a joined range can span several buffers of a BufferPool.
void Batch::begin_uses(std::span<const BatchRange> list, Shard shard) {
  for (const BatchRange& range : list) {
    if (range.local.size_bytes == 0) continue;
    UseCount& count = handle_of(range.local)->count_for(range.local, shard);
    if (!uses_.empty() && uses_.back() == &count) continue;
    uses_.push_back(&count);
    count.fetch_add(1, std::memory_order_relaxed);
  }
}

void Batch::end_uses() {
  for (UseCount* count : uses_) count->fetch_sub(1, std::memory_order_release);
  uses_.clear();
}

void Batch::release(RkeyCache& rkeys) {
  end_uses();
  for (const Run& run : runs_) rkeys.release(*run.rkey);
}

bool Batch::is_abandoned() const {
  return std::ranges::any_of(uses_,
                             [](const UseCount* count) { return (*count & kAbandoned) != 0; });
}

StrictOrder::Write Batch::extent() const {
  if (runs_.size() != 1) return StrictOrder::kAnywhere;
  const auto lowest =
      std::ranges::min_element(ranges_left(runs_[0]), {}, &BatchRange::offset_bytes);
  return {runs_[0].region.id, lowest->offset_bytes, runs_[0].end_bytes};
}

void Batch::begin() {
  has_begun_ = true;
  // A direct range that followed a write in frames would have to wait for a round trip.
  std::partition(runs_.begin(), runs_.end(), [](const Run& run) { return run.is_direct(); });
}

void Batch::await(std::uint32_t range) {
  if (range >= awaited_.size()) awaited_.resize(runs_left().front().end);
  awaited_[range] = {ranges_[range].local.data, ranges_[range].local.size_bytes};
}

}  // namespace farblock::fabric::detail
