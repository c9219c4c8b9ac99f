// Finds the parts of a buffer that are worth storing.
#pragma once

#include <algorithm>

#include "block/zeros.h"
#include "os/bytes.h"
#include "os/error.h"

namespace farblock::exports::snapshots {

using block::is_all_zeros;

/// Calls `Result<> take(position, bytes)` for each run of blocks that are not all zeros.
template <typename Take>
Result<> for_each_data_run(Bytes data, std::size_t block_bytes, Take take) {
  const auto skip = [&](std::size_t at, bool zeros) {
    while (at < data.size()) {
      const Bytes block = data.subspan(at, std::min(block_bytes, data.size() - at));
      if (is_all_zeros(block) != zeros) break;
      at += block.size();
    }
    return at;
  };
  for (std::size_t at = skip(0, true); at < data.size();) {
    const std::size_t end = skip(at, false);
    FARBLOCK_TRY(take(at, data.subspan(at, end - at)));
    at = skip(end, true);
  }
  return {};
}

}  // namespace farblock::exports::snapshots
