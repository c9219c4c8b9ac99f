// Detects whether an image has been changed, without reading its data.
#pragma once

#include <cstdint>
#include <string>

#include "client.h"

namespace farblock::volume::rbd {

/// As RbdImage::fingerprint(). `id` is the image's.
Result<std::uint64_t> fingerprint_of(const Client& client, const std::string& id,
                                     std::uint64_t size_bytes);

/// As RbdImage::backdate().
Result<> backdate_modification(const Client& client, const std::string& id);

}  // namespace farblock::volume::rbd
