// One worker's share of the memory that data passes through between a link and a volume.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "os/memory/mapping.h"
#include "protocol/native/io.h"

namespace farblock::target {

/// A buddy allocator. A block is aligned to its size, so direct I/O can use it, and the block freed
/// last is taken first, so little memory is ever touched. Thread: one. Only create() allocates.
class Staging {
 public:
  /// A block's offset, in pages.
  enum class Block : std::uint32_t {};
  /// The bytes that one session holds.
  using Account = std::uint64_t;

  /// No session holds more than this fraction.
  static constexpr std::size_t kShares = 4;
  static constexpr std::size_t kSmallestBytes = kShares * protocol::kMaxRequestBytes;

  /// `size_bytes` is rounded down to whole largest requests, and raised to kSmallestBytes.
  static Result<Staging> create(std::size_t size_bytes);
  /// Room for one largest request, all of which one account may hold.
  static Result<Staging> create_private();

  /// Nothing if there is no room at present. `size_bytes` is at most that of the largest request.
  std::optional<Block> take(std::size_t size_bytes, Account& account);
  void give_back(Block block, Account& account);

  /// Whether take() can be refused only because of other accounts.
  [[nodiscard]] bool is_within_share(std::size_t size_bytes, Account account) const {
    return account + (kPageBytes << order_of(size_bytes)) <= share_bytes_;
  }

  /// Whether more has been touched than one largest request needs.
  [[nodiscard]] bool is_swollen() const { return touched_chunks_ > 1; }
  /// Call it at intervals, unless a device has pinned the memory. While is_swollen(), gives the
  /// system back what has been free and unused for `calls` of them.
  void trim_after(unsigned calls);

  [[nodiscard]] std::span<std::byte> memory() const { return memory_.bytes(); }
  static std::size_t offset_of(Block block) { return static_cast<std::size_t>(block) * kPageBytes; }

 private:
  static constexpr std::size_t kPageBytes = 4096;
  static constexpr unsigned kTopOrder = 10;
  static_assert(kPageBytes << kTopOrder == protocol::kMaxRequestBytes);
  static constexpr std::uint32_t kNone = UINT32_MAX;

  // Means something only for the first page of a block.
  struct Page {
    std::uint32_t previous;
    std::uint32_t next;
    std::uint8_t order;
    bool free;
  };

  Staging(os::Mapping memory, std::size_t share_bytes);
  static unsigned order_of(std::size_t size_bytes) {
    return std::bit_width((size_bytes - 1) / kPageBytes);
  }
  void link(std::uint32_t page, unsigned order);
  void unlink(std::uint32_t page);

  os::Mapping memory_;
  std::size_t share_bytes_;
  std::vector<Page> pages_;
  // For each block of the top order: 0 if it is untouched, or else 1 + the trims since its last
  // use.
  std::vector<unsigned> ages_;
  std::size_t touched_chunks_ = 0;
  std::array<std::uint32_t, kTopOrder + 1> first_free_{};
};

}  // namespace farblock::target
