// Making a region's bytes durable, at its owner.
#pragma once

#include <cstdint>
#include <string>

#include "farblock/result.h"

namespace farblock::fabric::detail {

class RegionState;

/// Whether `fd` is a file or device on storage that outlives a power cut.
bool can_persist(int fd);

/// Syncs the folder entry of a file that may be new.
Result<> persist_name(const std::string& path);

/// Blocks. Once it has failed for a region it always fails: the kernel has dropped those pages.
Result<> persist(RegionState& region, std::uint64_t offset_bytes, std::uint64_t size_bytes);

}  // namespace farblock::fabric::detail
