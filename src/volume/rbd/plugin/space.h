// Asks the monitors how full a pool is.
#pragma once

#include <cstdint>

#include "client.h"
#include "volume/pool/pool.h"

namespace farblock::volume::rbd {

/// Without the replicas. Errors: kUnsupported if no Ceph manager has reported on the pool.
Result<PoolSpace> space_of(const Client& client, std::int64_t pool);

}  // namespace farblock::volume::rbd
