// The library's commands for volumes, with what the program shows beyond the library's results.
#pragma once

#include <string>
#include <vector>

#include "farblock/volumes.h"
#include "protocol/native/pool.h"

namespace farblock::initiator {

struct VolumeList {
  std::string target;  ///< The fabric address that has answered.
  /// All pages in one. An older target gives no details, and release 0.1.0 no NVMe listeners.
  protocol::Listing listing;
};

struct PoolCommandResult {
  bool changed = false;
  std::string name;  ///< Of the volume that was made or deleted.
  VolumeList list;   ///< It has the new volume.
};

VolumeInfo volume_info(const protocol::ListEntry& entry);

/// Blocks, and fails, as list_volumes() does.
Result<VolumeList> list_volumes_with_nvme(const std::vector<std::string>& addresses,
                                          const DiskOptions& options);

/// Blocks, and fails, as the calls of farblock/volumes.h do. The addresses give a snapshot's
/// source, and otherwise the request's name. The other of the two may be an address on the same
/// target.
Result<PoolCommandResult> run_pool_command(const std::vector<std::string>& addresses,
                                           protocol::PoolRequest request,
                                           const ProgressCallback& progress,
                                           const DiskOptions& options);

}  // namespace farblock::initiator
