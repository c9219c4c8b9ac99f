// Who may use the file that a copy makes.
#pragma once

#include <sys/types.h>

#include "farblock/result.h"

namespace farblock::tools {

/// A source's permissions. A volume, a device or a pipe has the default, for the owner alone.
struct Permissions {
  static Permissions of(int fd);
  /// Sets a new file's mode, within the umask, so that it admits no more users than the source.
  Result<> apply_to(int fd) const;

  mode_t mode = 0600;
  gid_t group = 0;
};

/// Gives a new file the owner, mode, ACL and other extended attributes of the one it will replace.
Result<> copy_attributes(int old_fd, int new_fd);

}  // namespace farblock::tools
