// How many workers a daemon runs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "os/thread.h"

namespace farblock::os {

/// One for each of `pinned_cpus`. With none, one for each usable core, up to four.
inline std::size_t worker_count(const std::vector<unsigned>& pinned_cpus) {
  constexpr std::size_t kMostUnpinned = 4;
  if (!pinned_cpus.empty()) return pinned_cpus.size();
  return std::clamp<std::size_t>(usable_cpus().size(), 1, kMostUnpinned);
}

}  // namespace farblock::os
