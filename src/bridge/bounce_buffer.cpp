#include "bridge/bounce_buffer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "os/error.h"

namespace farblock::bridge {

BounceBuffer::BounceBuffer(Buffer buffer) : buffer_(std::move(buffer)) {
  FARBLOCK_ASSERT(buffer_.size_bytes() == kBytes);
  for (std::uint16_t index = 0; index < kPieces; ++index) pieces_[index].next = index + 1;
}

/// Returns the first unit from `from` on that is `used`, or free; kUnits if there is none.
std::size_t BounceBuffer::next_unit(std::size_t from, bool used) const {
  for (; from < kUnits; from = round_down(from + kWordBits, kWordBits)) {
    const std::uint64_t word = used_[from / kWordBits];
    const std::uint64_t matches = (used ? word : ~word) >> (from % kWordBits);
    if (matches != 0) return from + std::countr_zero(matches);
  }
  return kUnits;
}

/// Returns the lowest room that fits, which is the likeliest to be in the cache.
std::optional<std::size_t> BounceBuffer::find_room(std::size_t units) const {
  for (std::size_t first = next_unit(0, false); first + units <= kUnits;) {
    const std::size_t end = units == 1 ? first + 1 : next_unit(first, true);
    if (end - first >= units) return first;
    first = next_unit(end, false);
  }
  return std::nullopt;
}

void BounceBuffer::flip(std::size_t first, std::size_t units) {
  for (std::size_t unit = first; unit < first + units; ++unit) {
    used_[unit / kWordBits] ^= std::uint64_t{1} << (unit % kWordBits);
  }
}

/// Records where a read's data must go. Takes nothing from the free list if that is too short.
std::optional<std::uint16_t> BounceBuffer::list_pieces(block::ScatterList& data,
                                                       std::uint32_t size_bytes) {
  block::ScatterList rest = data;
  for (std::uint16_t index = free_piece_; index != kNoPiece; index = pieces_[index].next) {
    const block::ScatterEntry entry = rest.take_piece(size_bytes);
    Piece& piece = pieces_[index];
    piece.data = entry.data;
    piece.size_bytes = entry.size_bytes;
    size_bytes -= entry.size_bytes;
    if (size_bytes == 0) {
      data = rest;
      return std::exchange(free_piece_, std::exchange(piece.next, kNoPiece));
    }
  }
  return std::nullopt;
}

std::optional<BounceBuffer::Handle> BounceBuffer::begin(block::ScatterList& data,
                                                        std::uint32_t size_bytes, bool is_read,
                                                        std::uint64_t tag) {
  const std::size_t units = units_for(size_bytes);
  const std::optional<std::size_t> first = find_room(units);
  if (!first) return std::nullopt;
  const std::optional<std::uint16_t> list = is_read ? list_pieces(data, size_bytes) : kNoPiece;
  if (!list) return std::nullopt;
  if (!is_read) data.read({buffer_.data() + *first * kUnitBytes, size_bytes});
  flip(*first, units);
  parts_[*first] = {tag, size_bytes, *list};
  return first;
}

Segment BounceBuffer::segment(Handle handle) const {
  return buffer_.segment(handle * kUnitBytes, parts_[handle].size_bytes);
}

std::uint64_t BounceBuffer::end(Handle handle, bool succeeded) {
  const Part& part = parts_[handle];
  const std::byte* from = buffer_.data() + handle * kUnitBytes;
  for (std::uint16_t index = part.first_piece; index != kNoPiece;) {
    Piece& piece = pieces_[index];
    if (succeeded) std::memcpy(piece.data, from, piece.size_bytes);
    from += piece.size_bytes;
    index = std::exchange(piece.next, std::exchange(free_piece_, index));
  }
  flip(handle, units_for(part.size_bytes));
  return part.tag;
}

}  // namespace farblock::bridge
