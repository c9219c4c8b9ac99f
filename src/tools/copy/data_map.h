// Where a side of a copy holds data, and the chunks that follow from that.
#pragma once

#include <cstdint>

#include "farblock/disk.h"
#include "tools/copy/chunk.h"

namespace farblock::tools {

class DataMap {
 public:
  virtual ~DataMap() = default;

  /// Returns the first range from `start` to `end` that may hold data, or an empty one at `end`.
  /// `start` never falls from one call to the next.
  virtual Result<Extent> next_data(std::uint64_t start, std::uint64_t end) = 0;
};

/// Returns the part of `extent` from `start` to `end`, or an empty range at `end`.
Extent clip(const Extent& extent, std::uint64_t start, std::uint64_t end);

/// Makes `chunk` the one at `offset_bytes` of a source of `size_bytes`: a hole, or data with at
/// most short holes. Returns the range that is to be read into it, and zeros the rest.
Result<Extent> plan_chunk(DataMap& map, std::uint64_t offset_bytes, std::uint64_t size_bytes,
                          Chunk& chunk);

}  // namespace farblock::tools
