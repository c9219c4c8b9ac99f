// Where a device lies in its machine: under which network interfaces, and near which cores.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "net/rdma/device/device.h"

namespace farblock::net::rdma {

/// Whether a port of `device` is the interface that has the local `address`, or lies under it, as
/// the members of a bond do. A failover can move the address to any such device.
bool can_have_address(const Device& device, const os::IpAddress& address);

/// Returns the completion vector whose interrupt is on `cpu`, if the driver has one for each core.
int vector_for(const Device& device, unsigned cpu);

/// Parses the kernel's format, such as "0-7,16-23".
std::vector<unsigned> parse_cpu_list(std::string_view text);

/// Returns the position of `cpu` in the order in which Linux spreads a device's interrupts: first
/// the `local` cores, which are sorted, and then the others.
unsigned interrupt_rank(std::span<const unsigned> local, unsigned cpu);

}  // namespace farblock::net::rdma
