// How `list`, `create` and `snapshot` show a volume.
#pragma once

#include <optional>
#include <vector>

#include "cli/output.h"
#include "initiator/native/volume_list.h"
#include "service/nvme_offer.h"

namespace farblock::cli {

struct ListedVolume {
  std::optional<protocol::ListEntry> entry;  ///< NVMe's discovery does not give it.
  service::NvmeOffer nvme;

  [[nodiscard]] Json json() const;
};
using ListedVolumes = std::vector<ListedVolume>;

/// `has_key` says whether the client has used a key. May block to look up the target's name.
Result<ListedVolumes> listed_volumes(const initiator::VolumeList& list, bool has_key);

/// Prints the `nvme connect` commands of the volumes that have any.
void print_nvme_commands(const ListedVolumes& volumes);

/// Returns null for a number that is not known.
Json optional_json(const std::optional<std::uint64_t>& number);

}  // namespace farblock::cli
