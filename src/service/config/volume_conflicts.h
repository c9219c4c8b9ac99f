// Volumes that are each right, but cannot be served together.
#pragma once

#include <cstdint>
#include <vector>

#include "service/daemon/daemons.h"

namespace farblock::service {

enum class FileMatch : std::uint8_t {
  kByPath,   ///< Touches no filesystem, so one that hangs holds nothing up.
  kByInode,  ///< Also sees through links.
};

/// Whether both are the same file or device, and one of them writes.
bool contend(const volume::Spec& one, const volume::Spec& other, FileMatch match);

/// What the settings alone show: one path or one id in two volumes, or more RAM than there is.
Result<> check_together(const std::vector<VolumeSettings>& volumes);

/// That no two volumes contend for a file by different paths.
Result<> check_files_differ(const std::vector<VolumeSettings>& volumes);

}  // namespace farblock::service
