// The claim on an RBD image: its exclusive lock, and a record in its metadata of whose it is.
#pragma once

#include <cstdint>

#include "farblock/result.h"
#include "volume/cluster.h"
#include "volume/rbd_image.h"

namespace farblock::volume {

/// As Cluster::take_claim(). `held`: one of this target's writers has the claim.
/// Errors: also kDisconnected if this client is blocklisted, or `held` and the lock is gone.
Result<std::uint64_t> take_rbd_claim(RbdImage& image, const Cluster::Ask& ask, bool held);

/// As Cluster::drop_claim(). Does nothing without the lock.
Result<> drop_rbd_claim(RbdImage& image, bool released);

}  // namespace farblock::volume
