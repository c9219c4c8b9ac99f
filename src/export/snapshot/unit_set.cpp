#include "export/snapshot/unit_set.h"

#include <bit>

#include "os/bytes.h"
#include "os/text/units.h"

namespace farblock::exports::snapshots {

std::uint64_t UnitSet::unit_for(std::uint64_t size_bytes, std::uint64_t min_bytes) {
  constexpr std::uint64_t kMaxUnits = 8 * kMiB * 8;
  return std::clamp(std::bit_ceil((size_bytes + kMaxUnits - 1) / kMaxUnits), min_bytes, kMiB);
}

UnitSet::UnitSet(std::uint64_t size_bytes, std::uint64_t unit_bytes)
    : shift_(std::countr_zero(unit_bytes)), leaves_(size_bytes / unit_bytes / kLeafUnits + 1) {}

void UnitSet::insert(Range range) {
  if (range.empty()) return;
  const std::uint64_t end = ((range.end - 1) >> shift_) + 1;
  for (std::uint64_t unit = range.begin >> shift_; unit < end;) {
    const std::uint64_t base = round_down(unit, kLeafUnits);
    const std::uint64_t stop = std::min(end, base + kLeafUnits);
    insert(leaves_[unit / kLeafUnits], unit - base, stop - base);
    unit = stop;
  }
}

void UnitSet::insert(Leaf& leaf, std::uint64_t first, std::uint64_t end) {
  if (end - first == kLeafUnits) leaf.count = kLeafUnits;
  while (first < end && leaf.count != kLeafUnits) {
    if (!leaf.words) leaf.words = std::make_unique<decltype(leaf.words)::element_type>();
    const std::uint64_t bits = std::min(end - first, 64 - first % 64);
    const std::uint64_t mask = UINT64_MAX >> (64 - bits) << (first % 64);
    std::uint64_t& word = (*leaf.words)[first / 64];
    leaf.count += std::popcount(mask & ~word);
    word |= mask;
    first += bits;
  }
  if (leaf.count == kLeafUnits) leaf.words.reset();
}

Range UnitSet::first_run(Range range, bool present) const {
  if (range.empty()) return {range.end, range.end};
  const std::uint64_t end = ((range.end - 1) >> shift_) + 1;
  const std::uint64_t first = find(range.begin >> shift_, end, present);
  if (first == end) return {range.end, range.end};
  return range.within({first << shift_, find(first, end, !present) << shift_});
}

// Returns `end` if there is no such unit before it.
std::uint64_t UnitSet::find(std::uint64_t unit, std::uint64_t end, bool present) const {
  while (unit < end) {
    const Leaf& leaf = leaves_[unit / kLeafUnits];
    if (!leaf.words) {
      if ((leaf.count != 0) == present) return unit;
      unit = round_down(unit, kLeafUnits) + kLeafUnits;
      continue;
    }
    const std::uint64_t word = (*leaf.words)[unit % kLeafUnits / 64];
    const std::uint64_t wanted = (present ? word : ~word) >> (unit % 64);
    if (wanted != 0) return std::min(end, unit + std::countr_zero(wanted));
    unit = round_down(unit, 64) + 64;
  }
  return end;
}

}  // namespace farblock::exports::snapshots
