// The allocator of staging memory, which data passes through between a transport and a volume.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "os/memory/mapping.h"

namespace farblock::exports {

/// A block is aligned to its size, so direct I/O can use it. The block that was freed last is
/// allocated first, so little memory is ever touched. Thread: one.
class BuddyAllocator {
 public:
  /// A block's offset, in pages.
  enum class Block : std::uint32_t {};
  /// The bytes that one session holds.
  using Account = std::uint64_t;

  /// This is also the limit for a read or a write.
  static constexpr std::size_t kMaxBlockBytes = 4 << 20;
  /// It takes this many accounts to fill the memory: none may hold more than its part.
  static constexpr std::size_t kQuotas = 4;

  /// `size_bytes` is rounded down to whole largest blocks, and raised to one for each quota.
  static Result<BuddyAllocator> create(std::size_t size_bytes, std::size_t quotas = kQuotas);

  /// Returns nothing if there is no room at present, or if the account would exceed its quota.
  std::optional<Block> allocate(std::size_t size_bytes, Account& account);
  void free(Block block, Account& account);

  [[nodiscard]] bool is_within_quota(std::size_t size_bytes, Account account) const {
    return account + (kPageBytes << order_of(size_bytes)) <= quota_bytes_;
  }

  /// Whether more than one largest block's memory has been touched.
  [[nodiscard]] bool can_trim() const { return touched_chunks_ > 1; }
  /// Call this at intervals, unless a device has pinned the memory. While can_trim(), it returns
  /// to the system the memory that has been idle for `calls` intervals.
  void trim_after(unsigned calls);

  [[nodiscard]] std::span<std::byte> memory() const { return memory_.bytes(); }
  static std::size_t offset_of(Block block) { return static_cast<std::size_t>(block) * kPageBytes; }

 private:
  static constexpr std::size_t kPageBytes = 4096;
  static constexpr unsigned kTopOrder = std::countr_zero(kMaxBlockBytes / kPageBytes);
  static constexpr std::uint32_t kNone = UINT32_MAX;

  // Only the entry of a block's first page is valid.
  struct Page {
    std::uint32_t previous;
    std::uint32_t next;
    std::uint8_t order;
    bool free;
  };

  BuddyAllocator(os::Mapping memory, std::size_t quota_bytes);
  static unsigned order_of(std::size_t size_bytes) {
    return std::bit_width((size_bytes - 1) / kPageBytes);
  }
  void link(std::uint32_t page, unsigned order);
  void unlink(std::uint32_t page);

  os::Mapping memory_;
  std::size_t quota_bytes_;
  std::vector<Page> pages_;
  // For each largest block: 0 if it is untouched, or else 1 + the trims since its last use.
  std::vector<unsigned> ages_;
  std::size_t touched_chunks_ = 0;
  std::array<std::uint32_t, kTopOrder + 1> first_free_{};
};

}  // namespace farblock::exports
