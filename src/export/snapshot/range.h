// A range of a volume's bytes, in the form that is easiest to cut and to compare.
#pragma once

#include <algorithm>
#include <cstdint>

namespace farblock::exports::snapshots {

struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] std::uint64_t size() const { return empty() ? 0 : end - begin; }
  /// Its start, of `max_bytes` at most.
  [[nodiscard]] Range first(std::uint64_t max_bytes) const {
    return {begin, begin + std::min(size(), max_bytes)};
  }
  /// The part that lies in `other` too. It may be empty.
  [[nodiscard]] Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  bool operator==(const Range&) const = default;
};

}  // namespace farblock::exports::snapshots
