// Detects image formats and compressed files, which must be converted to a raw disk before use.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock::block {

/// A signature lies within this many bytes of a file's start or end.
inline constexpr std::size_t kImageSignatureBytes = 512;

/// Returns qemu-img's or the compressor's name for the format of a file with this start and end,
/// or null for a raw disk. `end` may be empty if it is not known.
///
/// LUKS 1 counts as an image, since qemu-img makes and converts it. LUKS 2 is raw: qemu-img cannot
/// read it, and it is what a guest's own encrypted disk holds.
const char* image_format(std::string_view start, std::string_view end = {});

/// The same for an open file or block device of that size, without O_DIRECT. Its offset is kept.
Result<const char*> read_image_format(int fd, std::size_t size_bytes);

/// The shell command that makes a raw disk of the file at `path`, whose `format` is a result of
/// image_format(). It writes to a name that no file has, here or beside `path`.
std::string convert_command(std::string_view format, const std::string& path);

}  // namespace farblock::block
