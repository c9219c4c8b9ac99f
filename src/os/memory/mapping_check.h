// Checks what a caller says about its memory against /proc/self/maps.
#pragma once

#include "os/bytes.h"
#include "os/memory/mapping.h"

namespace farblock::os {

/// Whether all of `memory` is mapped with at least this protection. True if /proc cannot tell.
bool is_accessible(Bytes memory, Protection protection);

/// Succeeds if `memory` is a shared mapping of `fd` from `offset_bytes` on, so that whoever maps
/// that range sees the same bytes.
/// Errors: kInvalidArgument, with what the memory is instead; kUnsupported if /proc cannot tell.
Result<> check_maps_file(Bytes memory, int fd, std::uint64_t offset_bytes);

}  // namespace farblock::os
