// Small files that must stay writable when their filesystem is full.
#pragma once

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <string>

#include "os/bytes.h"
#include "os/fd.h"

namespace farblock::os {

/// Opens a file for writing, and creates it with mode 0600 if it is missing. Once it holds
/// padded_to_a_block() content, overwriting that needs no free space, even on btrfs.
/// On failure the result is not open, and errno says why.
inline Fd open_for_overwriting(const std::string& path, int more_flags = 0) {
  Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | more_flags, 0600));
  // Only an empty file on a copy-on-write filesystem accepts this flag.
  int flags = 0;
  if (file && ioctl(file.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;
    ioctl(file.get(), FS_IOC_SETFLAGS, &flags);
  }
  return file;
}

/// Appends zeros. btrfs stores a shorter file in its metadata, where each change needs space.
inline std::string padded_to_a_block(std::string content) {
  content.resize(round_up(content.size(), 4096));
  return content;
}

}  // namespace farblock::os
