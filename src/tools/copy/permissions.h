// Who may use the file that a copy makes.
#pragma once

#include <sys/types.h>

#include "farblock/result.h"

namespace farblock::tools {

/// What a source allows. The default, for a volume, a device or a pipe, is for the owner alone.
struct Permissions {
  static Permissions of(int fd);
  /// Sets the mode of a new file, within the umask, so that it lets no more users in.
  Result<> give_to(int fd) const;

  mode_t mode = 0600;
  gid_t group = 0;
};

/// Gives a new file the owner, mode and extended attributes, such as the ACL, of the one that it
/// will replace.
Result<> copy_attributes(int old_fd, int new_fd);

}  // namespace farblock::tools
