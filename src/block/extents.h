// Which ranges of a volume hold data.
#pragma once

#include <cstdint>
#include <vector>

namespace farblock::block {

struct Extent {
  std::uint64_t offset_bytes = 0;
  std::uint64_t length_bytes = 0;

  bool operator==(const Extent&) const = default;
};

/// Describes a volume from the offset that was asked for up to `end_bytes`. All of that outside
/// `data` reads as zeros. An extent may hold zeros too.
struct ExtentMap {
  std::vector<Extent> data;  ///< In order, apart from each other, and in whole blocks.
  std::uint64_t end_bytes = 0;

  bool operator==(const ExtentMap&) const = default;
};

}  // namespace farblock::block
