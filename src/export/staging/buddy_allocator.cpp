#include "export/staging/buddy_allocator.h"

#include <sys/mman.h>

#include <algorithm>

#include "os/error.h"

namespace farblock::exports {

Result<BuddyAllocator> BuddyAllocator::create(std::size_t size_bytes, std::size_t quotas) {
  size_bytes = std::max(size_bytes / kMaxBlockBytes, quotas) * kMaxBlockBytes;
  auto memory = os::Mapping::anonymous(size_bytes);
  FARBLOCK_TRY(memory);
  return BuddyAllocator(std::move(*memory), size_bytes / quotas);
}

BuddyAllocator::BuddyAllocator(os::Mapping memory, std::size_t quota_bytes)
    : memory_(std::move(memory)),
      quota_bytes_(quota_bytes),
      pages_(memory_.size() / kPageBytes),
      ages_(pages_.size() >> kTopOrder) {
  first_free_.fill(kNone);
  for (std::size_t end = pages_.size(); end > 0; end -= 1U << kTopOrder) {
    link(end - (1U << kTopOrder), kTopOrder);
  }
}

void BuddyAllocator::link(std::uint32_t page, unsigned order) {
  const std::uint32_t next = std::exchange(first_free_[order], page);
  pages_[page] = {kNone, next, static_cast<std::uint8_t>(order), true};
  if (next != kNone) pages_[next].previous = page;
}

void BuddyAllocator::unlink(std::uint32_t page) {
  Page& entry = pages_[page];
  (entry.previous == kNone ? first_free_[entry.order] : pages_[entry.previous].next) = entry.next;
  if (entry.next != kNone) pages_[entry.next].previous = entry.previous;
  entry.free = false;
}

std::optional<BuddyAllocator::Block> BuddyAllocator::allocate(std::size_t size_bytes,
                                                              Account& account) {
  FARBLOCK_ASSERT(size_bytes > 0 && size_bytes <= kMaxBlockBytes);
  const unsigned wanted = order_of(size_bytes);
  if (!is_within_quota(size_bytes, account)) return std::nullopt;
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

void BuddyAllocator::trim_after(unsigned calls) {
  for (std::size_t chunk = 0; chunk < ages_.size() && can_trim(); ++chunk) {
    const Page& first = pages_[chunk << kTopOrder];
    if (ages_[chunk] == 0 || !first.free || first.order != kTopOrder || ++ages_[chunk] <= calls)
      continue;
    madvise(memory_.data() + chunk * kMaxBlockBytes, kMaxBlockBytes, MADV_DONTNEED);
    ages_[chunk] = 0;
    --touched_chunks_;
  }
}

void BuddyAllocator::free(Block block, Account& account) {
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

}  // namespace farblock::exports
