#include "extent_cache.h"

#include <utility>

#include "os/bytes.h"
#include "os/error.h"

namespace farblock::nbd {

Result<std::shared_ptr<const ExtentMap>> ExtentCache::find(std::uint64_t offset_bytes,
                                                           std::uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t changes = disk_.changes();
  const bool is_unchanged = std::exchange(changes_, changes) == changes;
  if (!is_unchanged || disk_.has_failed()) kept_.reset();
  if (kept_ && kept_from_bytes_ <= offset_bytes && offset_bytes < kept_->end_bytes) return kept_;

  // While the disk is being changed, a long answer would be out of date at once.
  const bool keeps = reader_ != nullptr || (disk_.is_only_writer() && is_unchanged);
  const std::uint64_t start = round_down(offset_bytes, disk_.block_size_bytes());
  const std::uint64_t end =
      keeps ? disk_.size_bytes() : round_up(offset_bytes + size_bytes, disk_.block_size_bytes());
  auto map =
      reader_ != nullptr ? reader_->extents(start, end - start) : disk_.extents(start, end - start);
  FARBLOCK_TRY(map);
  auto found = std::make_shared<const ExtentMap>(std::move(*map));
  kept_ = keeps ? found : nullptr;
  kept_from_bytes_ = start;
  return found;
}

}  // namespace farblock::nbd
