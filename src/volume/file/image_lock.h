// The file locks that keep QEMU's programs and farblock from using one file at once.
#pragma once

#include "farblock/result.h"

namespace farblock::volume {

/// Declares that `fd` reads, and writes if `writes`, and that nobody else may write or resize.
/// The locks last until the descriptor is closed and its I/O has ended. Never waits.
/// Errors: kBusy if another process's use conflicts. Some locks may then be held, so close `fd`.
Result<> lock_image(int fd, bool writes);

}  // namespace farblock::volume
