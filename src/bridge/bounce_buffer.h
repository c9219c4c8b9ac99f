// Carries a guest's data where its memory cannot be registered safely: a device that has pinned a
// page goes on using it after a balloon has taken that page from the guest.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "block/scatter_list.h"
#include "farblock/disk.h"
#include "os/text/units.h"

namespace farblock::bridge {

/// A buffer of the bridge's own, in which each part of a read or write has room until it ends.
/// Copying may find a guest's page missing, so look for damage after begin() and after end().
/// Thread: one worker's. It does not allocate.
class BounceBuffer {
 public:
  static constexpr std::size_t kBytes = 4 * kMiB;
  /// The limit for one part, so that a large request leaves room for others.
  static constexpr std::size_t kMaxPartBytes = kBytes / 4;

  using Handle = std::size_t;  ///< The index of a part's first unit.

  /// `buffer` must be kBytes long.
  explicit BounceBuffer(Buffer buffer);

  /// Takes `size_bytes`, from 1 to kMaxPartBytes, off the front of `data`. A write's bytes are
  /// copied now. Returns nothing if another part must end first; an empty buffer always has room.
  std::optional<Handle> begin(block::ScatterList& data, std::uint32_t size_bytes, bool is_read,
                              std::uint64_t tag);
  [[nodiscard]] Segment segment(Handle handle) const;
  /// Copies a read that has `succeeded` to the guest, and frees its room. Returns begin()'s tag.
  std::uint64_t end(Handle handle, bool succeeded);

 private:
  static constexpr std::size_t kUnitBytes = 4 * kKiB;
  static constexpr std::size_t kUnits = kBytes / kUnitBytes;
  static constexpr std::size_t kWordBits = 64;
  static constexpr std::uint16_t kPieces = 2 * block::ScatterList::kMaxEntries;
  static constexpr std::uint16_t kNoPiece = kPieces;

  /// A range of guest memory that a read goes to, in a list.
  struct Piece {
    std::byte* data;
    std::uint32_t size_bytes;
    std::uint16_t next;
  };
  struct Part {
    std::uint64_t tag;
    std::uint32_t size_bytes;
    std::uint16_t first_piece;
  };

  static std::size_t units_for(std::size_t size_bytes) {
    return (size_bytes + kUnitBytes - 1) / kUnitBytes;
  }
  [[nodiscard]] std::size_t next_unit(std::size_t from, bool used) const;
  [[nodiscard]] std::optional<std::size_t> find_room(std::size_t units) const;
  void flip(std::size_t first, std::size_t units);
  std::optional<std::uint16_t> list_pieces(block::ScatterList& data, std::uint32_t size_bytes);

  Buffer buffer_;
  std::array<std::uint64_t, kUnits / kWordBits> used_{};  // A bit for each unit.
  std::array<Part, kUnits> parts_{};                      // Indexed by Handle.
  std::array<Piece, kPieces> pieces_{};
  std::uint16_t free_piece_ = 0;
};

}  // namespace farblock::bridge
