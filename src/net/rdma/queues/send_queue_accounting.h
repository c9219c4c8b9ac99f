// Counts a send queue's slots and buffer space, and decides which work requests are signalled (ask
// for a completion). No I/O here.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "os/text/units.h"

namespace farblock::net::rdma {

/// Hands out contiguous pieces of a buffer, which come back in the same order.
class ByteRing {
 public:
  struct Piece {
    std::uint32_t offset_bytes = 0;
    std::uint32_t held_bytes = 0;  ///< Includes what was skipped at the buffer's end.
  };

  explicit ByteRing(std::uint32_t size_bytes) : size_bytes_(size_bytes) {}

  /// Returns nothing unless `spare_bytes` would be left after it.
  std::optional<Piece> take(std::uint32_t size_bytes, std::uint32_t spare_bytes = 0) {
    const bool wraps = size_bytes > size_bytes_ - next_;
    const Piece piece{wraps ? 0 : next_, size_bytes + (wraps ? size_bytes_ - next_ : 0)};
    if (piece.held_bytes + spare_bytes > size_bytes_ - held_bytes_) return std::nullopt;
    held_bytes_ += piece.held_bytes;
    next_ = piece.offset_bytes + size_bytes;
    return piece;
  }

  /// Frees the oldest piece.
  void release(std::uint32_t held_bytes) { held_bytes_ -= held_bytes; }

 private:
  std::uint32_t size_bytes_;
  std::uint32_t next_ = 0;
  std::uint32_t held_bytes_ = 0;
};

/// What one work request takes, and who waits for it.
struct SendCost {
  std::uint32_t buffer_bytes = 0;
  std::uint32_t moved_bytes = 0;
  bool awaited = false;      ///< Its end must become known even if nothing more is posted.
  bool must_signal = false;  ///< A later completion would not prove that it has ended.
};

/// A slot and its buffer space come free only with a completion of its own or of a later request.
/// So unsignalled requests may hold at most a quarter of either, and a full queue always has a
/// completion on its way. `Entry` is what the caller keeps for each request.
template <typename Entry>
class SendQueueAccounting {
 public:
  using Number = std::uint32_t;

  /// Long chains report progress this often, so that their first buffers can be used again.
  static constexpr std::uint64_t kProgressBytes = 256 * kKiB;

  /// `depth` is a power of two.
  SendQueueAccounting(std::uint32_t depth, std::uint32_t buffer_bytes)
      : slots_(depth),
        mask_(depth - 1),
        full_budget_{depth / 4, buffer_bytes / 4, kProgressBytes},
        budget_(full_budget_) {}

  [[nodiscard]] std::uint32_t free_slots() const { return mask_ + 1 - (next_ - oldest_); }
  [[nodiscard]] bool empty() const { return next_ == oldest_; }
  /// Whether the newest request will get no completion, unless another follows.
  [[nodiscard]] bool ends_unsignalled() const { return budget_.requests != full_budget_.requests; }
  [[nodiscard]] Number next_number() const { return next_; }

  /// Takes a free slot. Returns whether the request must be signalled.
  bool add(const Entry& entry, const SendCost& cost) {
    slot(next_++) = {entry, false};
    if (cost.awaited) budget_.awaited = true;
    return signal_newest_if(cost.must_signal || uses_up(budget_.requests, 1) ||
                            uses_up(budget_.buffer_bytes, cost.buffer_bytes) ||
                            uses_up(budget_.moved_bytes, cost.moved_bytes));
  }

  /// Call it before a doorbell. Returns whether the newest request must be signalled after all.
  bool end_chain() { return signal_newest_if(budget_.awaited); }

  void complete(Number number) {
    slot(number).awaits_completion = false;
    if (number - oldest_ >= completed_ - oldest_) completed_ = number + 1;
  }

  /// Lets retire() free every slot. For a queue pair that has been destroyed.
  void abandon() {
    for (Slot& each : slots_) each.awaits_completion = false;
    completed_ = next_;
  }

  /// Frees the oldest slot if its request has ended.
  std::optional<Entry> retire() {
    if (oldest_ == completed_ || slot(oldest_).awaits_completion) return std::nullopt;
    return slot(oldest_++).entry;
  }

 private:
  struct Slot {
    Entry entry{};
    bool awaits_completion = false;
  };

  /// What may still be posted before the next signalled request.
  struct UnsignaledBudget {
    std::int64_t requests = 0;
    std::int64_t buffer_bytes = 0;
    std::int64_t moved_bytes = 0;
    bool awaited = false;  // One of the unsignalled requests is awaited.
  };

  Slot& slot(Number number) { return slots_[number & mask_]; }

  static bool uses_up(std::int64_t& left, std::int64_t cost) {
    return cost != 0 && (left -= cost) <= 0;
  }

  bool signal_newest_if(bool needed) {
    if (needed) {
      slot(next_ - 1).awaits_completion = true;
      budget_ = full_budget_;
    }
    return needed;
  }

  std::vector<Slot> slots_;
  Number mask_;
  Number oldest_ = 0;
  Number completed_ = 0;  // One past the newest request that has completed.
  Number next_ = 0;
  UnsignaledBudget full_budget_;
  UnsignaledBudget budget_;
};

}  // namespace farblock::net::rdma
