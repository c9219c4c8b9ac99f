// What a target remembers about a volume from one process to the next.
#pragma once

#include <cstdint>
#include <string>

#include "farblock/result.h"

namespace farblock::target {

struct VolumeState {
  std::uint64_t generation = 0;
  std::uint64_t failed_syncs = 0;
  bool claimed = false;  ///< The writer of `generation` has not let go.

  bool operator==(const VolumeState&) const = default;
};

/// Where in `folder` the state of the volume with this identity is kept.
std::string state_path(const std::string& folder, std::uint64_t identity);

/// Blocks. A missing file is a new volume's state.
Result<VolumeState> load_state(const std::string& path);

/// Blocks until it is durable. A crash leaves the old state or the new.
Result<> save_state(const std::string& path, const VolumeState& state);

/// Differs after each restart of this host.
std::uint64_t boot_id();

}  // namespace farblock::target
