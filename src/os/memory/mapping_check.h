// Checking a caller's word on which file its memory maps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "farblock/result.h"

namespace farblock::os {

/// Succeeds if `memory` is a shared mapping of `fd` from `offset_bytes` on, so that whoever maps
/// that range sees the same bytes. It reads /proc/self/maps.
/// Errors: kInvalidArgument, with what the memory is instead; kUnsupported if /proc cannot tell.
Result<> check_maps_file(std::span<const std::byte> memory, int fd, std::uint64_t offset_bytes);

}  // namespace farblock::os
