// Prefetches a range of a batch that is about to be sent in frames.
#pragma once

#include <algorithm>

#include "farblock/fabric_memory.h"
#include "os/memory/cache.h"

namespace farblock::fabric::detail {

/// Without this, the kernel's copy of scattered pages waits for each of them in turn. Past a
/// range's first page, the processor prefetches by itself.
inline void prefetch_for_sending(const Slice& range) {
  constexpr std::size_t kMostBytes = 4096;
  os::prefetch_range(range.data, std::min(range.size_bytes, kMostBytes));
}

}  // namespace farblock::fabric::detail
