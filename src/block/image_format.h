// Telling a raw disk from a virtual machine's image or a compressed file, which has to be
// converted first.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock::os {

/// How much of a file's start, and of its end, can hold a signature.
inline constexpr std::size_t kImageSignatureBytes = 512;

/// The format of the file that starts and ends like this, by qemu-img's or the compressor's name
/// for it; null for a raw disk. `end` may be empty if it is not known.
///
/// LUKS 1 counts as an image, since qemu-img makes and converts it. LUKS 2 is raw: qemu-img cannot
/// read it, and it is what a guest's own encrypted disk holds.
const char* image_format(std::string_view start, std::string_view end = {});

/// The same for an open file or block device, which must not have O_DIRECT. Its position stays.
Result<const char*> read_image_format(int fd);

/// The shell command that makes a raw disk of the file at `path`, whose `format` is a result of
/// image_format(). It writes to a name that no file has, here or beside `path`.
std::string convert_command(std::string_view format, const std::string& path);

/// "but a volume holds a raw disk; convert it with: COMMAND". Put it last in a message.
std::string how_to_convert(std::string_view format, const std::string& path);

/// `word` as one word of a shell command, on one line.
std::string shell_word(std::string_view word);

}  // namespace farblock::os
