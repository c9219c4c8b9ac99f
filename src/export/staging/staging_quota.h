// The staging memory that one session may use on one worker.
#pragma once

#include <cstdint>
#include <memory>

#include "export/staging/staging_pool.h"

namespace farblock::exports {

/// Allocates from the worker's pool, and from a reserve of the session's own while StagingReserves
/// has granted one. Thread: the worker's.
class StagingQuota {
 public:
  enum class Handle : std::uint64_t {};
  static constexpr Handle kNoBuffer{0};

  struct Buffer {
    Handle handle = kNoBuffer;
    const StagingPool* pool = nullptr;
    std::size_t offset_bytes = 0;
  };

  explicit StagingQuota(StagingPool& common) : common_(common) {}

  /// The handle is kNoBuffer if there is no room at present.
  Buffer allocate(std::size_t size_bytes) {
    if (const auto block = common_.allocator.allocate(size_bytes, held_)) {
      return buffer_of(*block, common_, kCommon);
    }
    if (!reserve_ || !common_.allocator.is_within_quota(size_bytes, held_ + held_in_reserve_)) {
      return {};
    }
    const auto block = reserve_->allocator.allocate(size_bytes, held_in_reserve_);
    if (!block) return {};
    idle_calls_ = 0;
    return buffer_of(*block, *reserve_, kReserved);
  }

  void free(Handle handle) {
    const auto number = static_cast<std::uint64_t>(handle);
    const BuddyAllocator::Block block{static_cast<std::uint32_t>(number)};
    if ((number & kCommon) != 0) return common_.allocator.free(block, held_);
    reserve_->allocator.free(block, held_in_reserve_);
  }

  /// For a size that allocate() has refused: whether other sessions are the cause.
  [[nodiscard]] bool needs_reserve(std::size_t size_bytes) const {
    return !reserve_ && common_.allocator.is_within_quota(size_bytes, held_);
  }
  void set_reserve(StagingPool reserve) {
    reserve_ = std::make_unique<StagingPool>(std::move(reserve));
    idle_calls_ = 0;
  }
  /// Call this at intervals. It frees the reserve and returns true after `calls` idle intervals.
  bool free_reserve_after(unsigned calls) {
    if (held_in_reserve_ == 0 && ++idle_calls_ >= calls) reserve_.reset();
    return !reserve_;
  }

 private:
  // A handle has one of these bits above its block's number.
  static constexpr std::uint64_t kCommon = std::uint64_t{1} << 32;
  static constexpr std::uint64_t kReserved = std::uint64_t{2} << 32;

  static Buffer buffer_of(BuddyAllocator::Block block, const StagingPool& pool, std::uint64_t bit) {
    return {Handle{bit | static_cast<std::uint32_t>(block)}, &pool,
            BuddyAllocator::offset_of(block)};
  }

  StagingPool& common_;
  BuddyAllocator::Account held_ = 0;
  std::unique_ptr<StagingPool> reserve_;
  BuddyAllocator::Account held_in_reserve_ = 0;
  unsigned idle_calls_ = 0;
};

}  // namespace farblock::exports
