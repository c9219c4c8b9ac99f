// Finds which ranges of an image hold data, in it or in its parents.
#pragma once

#include <cstdint>
#include <string>

#include "block/extents.h"
#include "client.h"
#include "header.h"

namespace farblock::volume::rbd {

/// As RbdImage::extents().
Result<block::ExtentMap> extents_of(const Client& client, const std::string& id,
                                    std::uint64_t snapshot, block::Extent range,
                                    std::uint32_t block_size_bytes, std::size_t max_extents);

/// As RbdImage::used_bytes().
Result<std::uint64_t> used_bytes_of(const Client& client, const std::string& id,
                                    std::uint64_t snapshot);

/// False only if it is certain that the layer has no data object.
Result<bool> may_have_objects(const Client& client, const Layer& layer);

}  // namespace farblock::volume::rbd
