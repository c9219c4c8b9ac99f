// How a front end itself has mapped a file that it shares.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

namespace farblock::virtio {

/// The inode of the file that the peer of `socket` has mapped privately at `user_address`: what it
/// writes there never reaches the file. Nothing if that is not so, or /proc does not tell us.
std::optional<ino_t> privately_mapped_file(int socket, std::uint64_t user_address);

}  // namespace farblock::virtio
