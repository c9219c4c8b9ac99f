// Makes an ExtentMap of ranges of data that need not be whole blocks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "block/extents.h"
#include "os/bytes.h"

namespace farblock::block {

/// Widens each range to whole blocks, cuts it to the range that was asked for, and joins those that
/// then touch.
class ExtentBuilder {
 public:
  /// `range` is whole blocks.
  ExtentBuilder(Extent range, std::uint32_t block_size_bytes, std::size_t max_extents)
      : end_bytes_(range.offset_bytes + range.length_bytes),
        block_size_bytes_(block_size_bytes),
        max_extents_(std::max<std::size_t>(max_extents, 1)),
        map_{.end_bytes = range.offset_bytes} {}

  /// Says that the next data lies in [start, stop). It is left out if the map is full.
  void add_data(std::uint64_t start, std::uint64_t stop) {
    if (start >= stop) return;
    add_zeros_until(start);
    stop = round_up(std::min(stop, end_bytes_), block_size_bytes_);
    if (done() || stop <= position()) return;
    Extent* const last = map_.data.empty() ? nullptr : &map_.data.back();
    if (last != nullptr && last->offset_bytes + last->length_bytes == position()) {
      last->length_bytes = stop - last->offset_bytes;
    } else if (map_.data.size() < max_extents_) {
      map_.data.push_back({position(), stop - position()});
    } else {
      full_ = true;
      return;
    }
    map_.end_bytes = stop;
  }

  /// Says that there is no more data before `stop`.
  void add_zeros_until(std::uint64_t stop) {
    if (full_) return;
    map_.end_bytes =
        std::max(position(), round_down(std::min(stop, end_bytes_), block_size_bytes_));
  }

  /// The map describes everything before this.
  [[nodiscard]] std::uint64_t position() const { return map_.end_bytes; }
  /// Whether the map is full, or describes the whole range.
  [[nodiscard]] bool done() const { return full_ || position() == end_bytes_; }
  [[nodiscard]] ExtentMap take() { return std::move(map_); }

 private:
  const std::uint64_t end_bytes_;
  const std::uint32_t block_size_bytes_;
  const std::size_t max_extents_;
  ExtentMap map_;
  bool full_ = false;
};

}  // namespace farblock::block
