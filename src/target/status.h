// What an operator is told about a target.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "export/volume_status.h"
#include "os/thread/waiter.h"

namespace farblock::target {

struct WorkerStatus {
  unsigned queues = 0;
  os::PollCounts polls;
};

struct Status {
  std::vector<exports::VolumeStatus> volumes;  ///< By name.
  std::vector<WorkerStatus> workers;
  std::uint64_t connections = 0;  ///< Control connections and queues, at present.
  /// By Errc: connections and control steps that were refused since the start.
  std::array<std::uint64_t, block::kErrorCauses> refusals{};
};

}  // namespace farblock::target
