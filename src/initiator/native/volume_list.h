// list_volumes(), with what the program shows beyond the library's VolumeInfo.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "protocol/native/listing.h"

namespace farblock::initiator {

struct VolumeList {
  std::string target;  ///< The fabric address that has answered.
  std::vector<VolumeInfo> volumes;
  // Both are empty if the target has no NVMe listener, or is too old to tell.
  std::vector<protocol::NvmeListener> nvme_listeners;
  std::map<std::string, std::string> nqns;  ///< By the volume's name.
};

/// Blocks, and fails, as list_volumes() does.
Result<VolumeList> list_volumes_with_nvme(const std::vector<std::string>& addresses,
                                          const DiskOptions& options);

}  // namespace farblock::initiator
