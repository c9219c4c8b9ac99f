// How many workers a daemon runs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "os/process/cgroup.h"
#include "os/thread/thread.h"

namespace farblock::os {

/// One for each of `pinned_cpus`. With none, one for each usable core, up to four, and no more than
/// the cgroup's CPU quota can keep busy.
inline std::size_t worker_count(const std::vector<unsigned>& pinned_cpus) {
  constexpr double kMaxUnpinned = 4;
  if (!pinned_cpus.empty()) return pinned_cpus.size();
  const auto cores = static_cast<double>(usable_cpus().size());
  const double granted = std::min(cores, std::ceil(cgroup_cpu_quota().value_or(cores)));
  return static_cast<std::size_t>(std::clamp(granted, 1.0, kMaxUnpinned));
}

}  // namespace farblock::os
