// The operator's choices for RDMA devices.
#pragma once

#include "farblock/fabric_memory.h"

namespace farblock::net::rdma {

/// The library's public type, so that one set of flags serves every protocol.
using Options = fabric::DomainOptions;

}  // namespace farblock::net::rdma
