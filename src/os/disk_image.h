// Telling a raw disk from a virtual machine's image, which has to be converted first.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace farblock::os {

inline constexpr std::size_t kImageSignatureBytes = 32;

/// The name that qemu-img has for the kind of image that starts like this; null for a raw one.
const char* image_format(std::string_view start);

/// The end of a warning, with the command that converts the image at `path`.
std::string how_to_convert(std::string_view format, const std::string& path);

}  // namespace farblock::os
