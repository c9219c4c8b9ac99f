// Small files that must stay writable when their filesystem is full.
#pragma once

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <string>

#include "os/bytes.h"
#include "os/fd.h"

namespace farblock::os {

/// Opens it for writing, and makes it, for its owner only, if it is missing. Once it holds
/// padded_to_a_block() content, overwriting that needs no free space, on btrfs too.
/// On failure it is not open, and errno says why.
inline Fd open_for_overwriting(const std::string& path, int more_flags = 0) {
  Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | more_flags, 0600));
  // Only an empty file on a copy-on-write filesystem takes this.
  int flags = 0;
  if (file && ioctl(file.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;
    ioctl(file.get(), FS_IOC_SETFLAGS, &flags);
  }
  return file;
}

/// With zeros. btrfs keeps a shorter file among its metadata, and needs space for each change.
inline std::string padded_to_a_block(std::string content) {
  content.resize(round_up(content.size(), 4096));
  return content;
}

}  // namespace farblock::os
