// A copy of one scattered page spends much of its time waiting: for the page's translation, and for
// the processor's prefetcher to notice it. So several short ranges are copied at once, in *lanes*,
// and wait together.
#include "fabric/providers/shm/batch_copy.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "os/bytes.h"
#include "os/memory/cache.h"
#include "os/text/units.h"

namespace farblock::fabric::shm {
namespace {

constexpr std::size_t kLanes = 4;
constexpr std::size_t kStepBytes = 2 * os::kCacheLineBytes;
// Each lane runs this far behind the one before it. At equal offsets in their pages, the lanes
// would compete for one set of the cache, and loads would wait for unrelated stores.
constexpr std::size_t kLagBytes = 2 * kStepBytes;
constexpr std::size_t kMinLaneBytes = kLanes * kLagBytes;
// Longer ranges gain nothing, and memcpy() knows the processor better.
constexpr std::size_t kMaxLaneBytes = 16 * kKiB;

struct Lane {
  std::byte* to;
  const std::byte* from;
};
using Lanes = std::array<Lane, kLanes>;

[[gnu::always_inline]] inline Lane lane_of(std::byte* mapping, const BatchRange& range,
                                           Direction direction) {
  std::byte* const remote = mapping + range.offset_bytes;
  return direction == Direction::kToPeer ? Lane{remote, range.local.data}
                                         : Lane{range.local.data, remote};
}

[[gnu::always_inline]] inline void copy_step(const Lane& lane, std::size_t offset_bytes) {
  using Vector [[gnu::vector_size(32)]] = char;
  constexpr std::size_t kVectors = kStepBytes / sizeof(Vector);
  Vector loaded[kVectors];
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kVectors; ++i) {
    std::memcpy(&loaded[i], lane.from + offset_bytes + i * sizeof(Vector), sizeof(Vector));
  }
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kVectors; ++i) {
    std::memcpy(lane.to + offset_bytes + i * sizeof(Vector), &loaded[i], sizeof(Vector));
  }
}

// `size_bytes` is a multiple of kStepBytes.
[[gnu::always_inline]] inline void interleave(const Lanes lanes, std::size_t size_bytes) {
  for (std::size_t lead = 0; lead < size_bytes + (kLanes - 1) * kLagBytes; lead += kStepBytes) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kLanes; ++i) {
      const std::size_t offset_bytes = lead - i * kLagBytes;  // It wraps until the lane starts.
      if (offset_bytes < size_bytes) copy_step(lanes[i], offset_bytes);
    }
  }
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] void copy_lanes(const Lanes& lanes, std::size_t size_bytes) {
  interleave(lanes, size_bytes);
}
bool can_copy_lanes() { return __builtin_cpu_supports("avx2"); }
#else
void copy_lanes(const Lanes& lanes, std::size_t size_bytes) { interleave(lanes, size_bytes); }
bool can_copy_lanes() { return true; }
#endif

// How much of each of these ranges to copy in lanes.
std::size_t lane_bytes(std::span<const BatchRange> group) {
  if (group.size() < kLanes || !can_copy_lanes()) return 0;
  std::size_t shortest_bytes = SIZE_MAX;
  for (const BatchRange& range : group) {
    shortest_bytes = std::min(shortest_bytes, range.local.size_bytes);
  }
  if (shortest_bytes < kMinLaneBytes || shortest_bytes > kMaxLaneBytes) return 0;
  return round_down(shortest_bytes, kStepBytes);
}

std::span<const BatchRange> first_group(std::span<const BatchRange> ranges) {
  return ranges.first(std::min(ranges.size(), kLanes));
}

}  // namespace

std::size_t copy_ranges(std::byte* mapping, std::span<const BatchRange> ranges,
                        Direction direction) {
  std::size_t total_bytes = 0;
  while (!ranges.empty()) {
    const std::span<const BatchRange> group = first_group(ranges);
    ranges = ranges.subspan(group.size());
    for (const BatchRange& next : first_group(ranges)) {
      for (const std::byte* start : {mapping + next.offset_bytes, next.local.data}) {
        os::prefetch_line(start);
        if (next.local.size_bytes > os::kCacheLineBytes)
          os::prefetch_line(start + os::kCacheLineBytes);
      }
    }
    Lanes lanes;
    for (std::size_t i = 0; i < group.size(); ++i) lanes[i] = lane_of(mapping, group[i], direction);
    const std::size_t done_bytes = lane_bytes(group);
    if (done_bytes != 0) copy_lanes(lanes, done_bytes);
    for (std::size_t i = 0; i < group.size(); ++i) {
      const std::size_t size_bytes = group[i].local.size_bytes;
      total_bytes += size_bytes;
      if (size_bytes == done_bytes) continue;
      std::memcpy(lanes[i].to + done_bytes, lanes[i].from + done_bytes, size_bytes - done_bytes);
    }
  }
  return total_bytes;
}

}  // namespace farblock::fabric::shm
