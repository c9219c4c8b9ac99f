// A pool whose volumes are the images of a Ceph pool or namespace.
#pragma once

#include <memory>

#include "volume/pool/pool.h"

namespace farblock::volume {

/// Does not wait for the cluster. Each call connects if need be, and fails with kTimedOut once the
/// cluster has been silent for the spec's timeout. Errors: those of loading the plug-in.
Result<std::unique_ptr<Pool>> open_rbd_pool(const RbdSpec& spec, const LogCallback& log);

}  // namespace farblock::volume
