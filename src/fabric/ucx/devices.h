// The devices that UCX needs for an address.
#pragma once

#include <span>
#include <string>

#include "os/socket.h"

namespace farblock::fabric::ucx {

/// For UCX_NET_DEVICES: the interfaces that reach `near`, and every RDMA port. Empty if any
/// interface may be needed.
std::string devices_near(std::span<const os::IpAddress> near);

}  // namespace farblock::fabric::ucx
