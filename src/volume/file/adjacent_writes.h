// Merges small writes that follow one another in a file, so that one system call makes them all.
#pragma once

#include <algorithm>
#include <array>

#include "os/text/units.h"
#include "volume/volume.h"

namespace farblock::volume {

class AdjacentWrites {
 public:
  /// Takes the first of `writes`, and as many of the next as continue it.
  explicit AdjacentWrites(RequestList& writes) {
    merged_.offset_bytes = writes.front().offset_bytes;
    while (!writes.empty() && fits(writes.front())) {
      Request& write = writes.pop();
      const std::size_t used = merged_.segments.size();
      std::ranges::copy(write.segments, segments_.begin() + used);
      merged_.segments = std::span(segments_).first(used + write.segments.size());
      merged_.length_bytes += write.length_bytes;
      parts_[count_++] = &write;
    }
    if (count_ == 0) parts_[count_++] = &writes.pop();
  }
  AdjacentWrites(const AdjacentWrites&) = delete;

  /// At least one.
  [[nodiscard]] std::span<Request* const> parts() const { return {parts_.data(), count_}; }
  /// A write with the effect of all parts, if there are several.
  [[nodiscard]] const Request& merged() const { return merged_; }

 private:
  // More would save little, and keep the first part waiting for the last.
  static constexpr std::uint64_t kMaxBytes = 64 * kKiB;
  // Every part has a segment, so this limits the parts too.
  static constexpr std::size_t kMaxSegments = 32;

  [[nodiscard]] bool fits(const Request& write) const {
    return write.offset_bytes == merged_.offset_bytes + merged_.length_bytes &&
           merged_.length_bytes + write.length_bytes <= kMaxBytes &&
           merged_.segments.size() + write.segments.size() <= kMaxSegments;
  }

  Request merged_{.operation = block::Op::kWrite};
  std::array<iovec, kMaxSegments> segments_;
  std::array<Request*, kMaxSegments> parts_;
  std::size_t count_ = 0;
};

}  // namespace farblock::volume
