// A number that names a file or a block device across restarts.
#pragma once

#include <cstdint>

namespace farblock::volume {

/// Never zero. It survives a rename and a reboot, and changes when the file is replaced.
std::uint64_t identity_of(int fd);

}  // namespace farblock::volume
