// An open file, block device or stream, for either end of a copy.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <optional>
#include <string>

#include "os/fd.h"

namespace farblock::tools {

struct OpenFile {
  std::string name;  ///< For messages.
  os::Fd fd;
  mode_t type = 0;
  /// For a regular file or a block device: its position when opened, and the bytes after that.
  std::uint64_t start_bytes = 0;
  std::uint64_t size_bytes = 0;

  [[nodiscard]] bool seekable() const { return S_ISREG(type) || S_ISBLK(type); }
};

/// Opens an existing file. "-" is standard input if `flags` is O_RDONLY, and otherwise standard
/// output. Errors: kInvalidArgument for a folder or a terminal.
Result<OpenFile> open_file(const std::string& path, const std::string& name, int flags);

/// Whether anything on this machine, even a mapping or a loop device, can write the regular file.
/// `fd` must be read-only. Returns nothing if the kernel cannot tell, as for another user's file.
std::optional<bool> has_writer(int fd);

}  // namespace farblock::tools
