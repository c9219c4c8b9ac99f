// Keeping a Ceph client that has lost an image's lock from ever writing again.
#pragma once

#include <string>

#include "farblock/result.h"
#include "volume/rbd/image.h"

namespace farblock::volume {

/// Blocklists that client for years. Ceph's own entries last an hour, after which a target that was
/// paused or cut off for all that time would deliver its old writes.
/// Errors: kAccessDenied, with the remedy, if Ceph's user may not add the entry, or may not replace
/// a short one that is there already.
Result<> fence_rbd_client(RbdImage& image, const std::string& address);

/// Whether fence_rbd_client() has made its entry, and not librbd or an operator.
Result<bool> is_fenced_by_target(RbdImage& image, const std::string& address);

}  // namespace farblock::volume
