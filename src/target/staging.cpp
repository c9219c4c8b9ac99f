// Splitting and merging staging blocks.
#include "target/staging.h"

#include <sys/mman.h>

#include <algorithm>

#include "os/error.h"

namespace farblock::target {

Result<Staging> Staging::create(std::size_t size_bytes) {
  auto memory = os::Mapping::anonymous(
      std::max<std::size_t>(round_down(size_bytes, protocol::kMaxRequestBytes), kSmallestBytes));
  FARBLOCK_TRY(memory);
  const std::size_t share_bytes = memory->size() / kShares;
  return Staging(std::move(*memory), share_bytes);
}

Result<Staging> Staging::create_private() {
  auto memory = os::Mapping::anonymous(protocol::kMaxRequestBytes);
  FARBLOCK_TRY(memory);
  return Staging(std::move(*memory), protocol::kMaxRequestBytes);
}

Staging::Staging(os::Mapping memory, std::size_t share_bytes)
    : memory_(std::move(memory)),
      share_bytes_(share_bytes),
      pages_(memory_.size() / kPageBytes),
      ages_(pages_.size() >> kTopOrder) {
  first_free_.fill(kNone);
  for (std::size_t end = pages_.size(); end > 0; end -= 1U << kTopOrder) {
    link(end - (1U << kTopOrder), kTopOrder);
  }
}

void Staging::link(std::uint32_t page, unsigned order) {
  const std::uint32_t next = std::exchange(first_free_[order], page);
  pages_[page] = {kNone, next, static_cast<std::uint8_t>(order), true};
  if (next != kNone) pages_[next].previous = page;
}

void Staging::unlink(std::uint32_t page) {
  Page& entry = pages_[page];
  (entry.previous == kNone ? first_free_[entry.order] : pages_[entry.previous].next) = entry.next;
  if (entry.next != kNone) pages_[entry.next].previous = entry.previous;
  entry.free = false;
}

std::optional<Staging::Block> Staging::take(std::size_t size_bytes, Account& account) {
  FARBLOCK_ASSERT(size_bytes > 0 && size_bytes <= protocol::kMaxRequestBytes);
  const unsigned wanted = order_of(size_bytes);
  if (!is_within_share(size_bytes, account)) return std::nullopt;
  unsigned order = wanted;
  while (order <= kTopOrder && first_free_[order] == kNone) ++order;
  if (order > kTopOrder) return std::nullopt;
  const std::uint32_t page = first_free_[order];
  unlink(page);
  while (order-- > wanted) link(page + (1U << order), order);
  pages_[page].order = static_cast<std::uint8_t>(wanted);
  account += kPageBytes << wanted;
  if (std::exchange(ages_[page >> kTopOrder], 1) == 0) ++touched_chunks_;
  return Block{page};
}

void Staging::trim_after(unsigned calls) {
  for (std::size_t chunk = 0; chunk < ages_.size() && is_swollen(); ++chunk) {
    const Page& first = pages_[chunk << kTopOrder];
    if (ages_[chunk] == 0 || !first.free || first.order != kTopOrder || ++ages_[chunk] <= calls)
      continue;
    madvise(memory_.data() + chunk * protocol::kMaxRequestBytes, protocol::kMaxRequestBytes,
            MADV_DONTNEED);
    ages_[chunk] = 0;
    --touched_chunks_;
  }
}

void Staging::give_back(Block block, Account& account) {
  auto page = static_cast<std::uint32_t>(block);
  unsigned order = pages_[page].order;
  account -= kPageBytes << order;
  for (; order < kTopOrder; ++order) {
    const std::uint32_t buddy = page ^ (1U << order);
    if (!pages_[buddy].free || pages_[buddy].order != order) break;
    unlink(buddy);
    page = std::min(page, buddy);
  }
  link(page, order);
}

}  // namespace farblock::target
