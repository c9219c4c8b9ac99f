// The memory that one session may use on one worker.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fabric/setup/providers.h"
#include "farblock/fabric_memory.h"
#include "target/segment_lists.h"
#include "target/staging.h"

namespace farblock::target {

/// Whether the domain's device holds on to the pages of registered memory.
inline bool pins_pages(const fabric::Domain& domain) {
  return fabric::capabilities_of(domain.scheme()).uses_device;
}

/// Staging memory, registered once for each of the target's domains.
struct Pool {
  static Result<std::unique_ptr<Pool>> create(Result<Staging> staging,
                                              std::span<const fabric::Domain> domains);

  [[nodiscard]] bool can_shrink() const { return staging.is_swollen() && !pinned; }

  Staging staging;
  std::vector<fabric::Region> regions;
  bool pinned = false;
};

/// A part of the worker's pool. Nothing can take memory back from a stuck session, so while such
/// sessions fill that pool, a share can be lent a reserve of its own. Thread: its worker's.
class Share {
 public:
  /// Not 0.
  enum class Ticket : std::uint64_t {};

  struct Room {
    Ticket ticket;
    const fabric::Region* region;
    std::size_t offset_bytes;
  };

  explicit Share(Pool& common) : common_(common) {}

  /// Nothing if there is no room at present.
  std::optional<Room> take(std::size_t size_bytes, std::size_t domain) {
    if (auto block = common_.staging.take(size_bytes, held_)) {
      return Room{ticket_of(*block, kCommon), &common_.regions[domain], Staging::offset_of(*block)};
    }
    return reserve_ ? take_reserved(size_bytes, domain) : std::nullopt;
  }

  void give_back(Ticket ticket) {
    const auto number = static_cast<std::uint64_t>(ticket);
    const Staging::Block block{static_cast<std::uint32_t>(number)};
    if ((number & kCommon) != 0) return common_.staging.give_back(block, held_);
    reserve_->staging.give_back(block, held_in_reserve_);
  }

  /// For a size that take() has refused: whether that is the fault of other sessions.
  [[nodiscard]] bool needs_reserve(std::size_t size_bytes) const {
    return !reserve_ && common_.staging.is_within_share(size_bytes, held_);
  }
  void lend(std::unique_ptr<Pool> reserve);
  /// Call it at intervals. Frees the reserve once it has been unused for `calls` of them.
  bool end_loan_after(unsigned calls);

  SegmentLists lists;

 private:
  static constexpr std::uint64_t kCommon = std::uint64_t{1} << 32;
  static constexpr std::uint64_t kReserved = std::uint64_t{2} << 32;

  static Ticket ticket_of(Staging::Block block, std::uint64_t pool) {
    return Ticket{pool | static_cast<std::uint32_t>(block)};
  }
  std::optional<Room> take_reserved(std::size_t size_bytes, std::size_t domain);

  Pool& common_;
  Staging::Account held_ = 0;
  std::unique_ptr<Pool> reserve_;
  Staging::Account held_in_reserve_ = 0;
  unsigned unused_for_ = 0;
};

}  // namespace farblock::target
