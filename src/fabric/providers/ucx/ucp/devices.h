// The devices that UCX needs for an address.
#pragma once

#include <span>
#include <string>

#include "os/socket/socket.h"

namespace farblock::fabric::ucx {

/// Whether `near` has addresses, and only loopback ones.
bool stays_on_loopback(std::span<const os::IpAddress> near);

/// Whether a context for `near` is given any RDMA port.
bool may_use_rdma(std::span<const os::IpAddress> near);

/// Whether an InfiniBand or RoCE device reaches any of `near`. For a wildcard, or no address,
/// whether there is any RDMA device.
bool on_rdma_device(std::span<const os::IpAddress> near);

/// Returns a value for UCX_NET_DEVICES: the interfaces that reach `near` and, unless that is
/// loopback, every RDMA port. It is empty if any interface may be needed.
std::string devices_near(std::span<const os::IpAddress> near);

}  // namespace farblock::fabric::ucx
