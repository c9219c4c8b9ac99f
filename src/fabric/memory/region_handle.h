// What a Slice points to: whether its region still exists, and how many operations use it.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "fabric/provider.h"
#include "os/memory/cache.h"

namespace farblock::fabric::detail {

class RegionState;

/// Counts the slices that unfinished operations borrow.
using UseCount = std::atomic<std::uint32_t>;
/// Set in a UseCount: the Region is gone, and the memory is the caller's, so it may be gone too.
inline constexpr std::uint32_t kAbandoned = 1U << 31;

/// A region's counts are split into shards, so that each worker writes a cache line of its own.
enum class Shard : std::uint32_t {};
/// Aligned to two lines, because processors fetch them in pairs.
struct alignas(2 * os::kCacheLineBytes) ShardCounts {
  UseCount uses{0};
  std::atomic<std::uint32_t> accesses{0};  ///< See RegionState::enter().
};
/// For threads that are not workers. It counts the calls that are queued for a pool's worker, and
/// is read first, because those uses move from it to other shards.
inline constexpr Shard kCallersShard{0};

/// Slices are plain values, which can outlive their Region. So a handle is never freed, and serves
/// another region only after many more have gone. Thread: any.
struct RegionHandle : RegionHead {
  static RegionHandle& acquire();
  static void release(RegionHandle& handle);
  /// A handle of no region. Every operation refuses a slice that has it.
  static RegionHandle& none();

  /// The region must exist. A BufferPool's has a count for each buffer.
  [[nodiscard]] UseCount& count_for(const Slice& slice, Shard shard) const {
    if (buffer_stride_bytes != 0) [[unlikely]] {
      const auto offset_bytes = static_cast<std::size_t>(slice.data - bytes.data());
      if (offset_bytes < bytes.size()) return count_of_buffer(offset_bytes / buffer_stride_bytes);
    }
    return shards[static_cast<std::size_t>(shard)].uses;
  }
  [[nodiscard]] UseCount& count_of_buffer(std::size_t index) const { return buffer_counts[index]; }

  /// The domain whose reads and writes may use the region. Null once it is withdrawn.
  std::atomic<const DomainState*> domain{nullptr};
  std::atomic<bool> dropped{true};
  std::span<std::byte> bytes;
  RegionState* state = nullptr;
  ShardCounts* shards = nullptr;
  UseCount* buffer_counts = nullptr;
  std::size_t buffer_stride_bytes = 0;
};

inline const RegionHandle* handle_of(const Slice& slice) {
  return static_cast<const RegionHandle*>(slice.region);
}

/// Keeps the slices' regions, which must exist, until end_use().
inline void begin_use(std::span<const Slice> slices, Shard shard) {
  for (const Slice& slice : slices) {
    if (slice.region == nullptr) continue;
    handle_of(slice)->count_for(slice, shard).fetch_add(1, std::memory_order_relaxed);
  }
}

inline void end_use(std::span<const Slice> slices, Shard shard) {
  for (const Slice& slice : slices) {
    if (slice.region == nullptr) continue;
    handle_of(slice)->count_for(slice, shard).fetch_sub(1, std::memory_order_release);
  }
}

}  // namespace farblock::fabric::detail
