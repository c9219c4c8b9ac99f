// Chooses the address to tell people, for a listener that is bound to all of them.
#pragma once

#include <net/if.h>

#include "net/host.h"

namespace farblock::net {

/// Returns the addresses at which other machines may reach this one.
inline std::vector<InterfaceAddress> outward_addresses(int family) {
  std::vector<InterfaceAddress> all = interface_addresses();
  std::erase_if(all, [family](const InterfaceAddress& entry) {
    const bool outward = (entry.flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
    const bool link_local = entry.address.host().find('%') != std::string::npos;
    return entry.address.family() != family || !outward || link_local;
  });
  return all;
}

inline os::IpAddress loopback_address(int family) {
  return *os::parse_ip(family == AF_INET6 ? "::1" : "127.0.0.1", 0);
}

/// Returns the first of them, or else loopback.
inline os::IpAddress outward_address(int family) {
  const std::vector<InterfaceAddress> all = outward_addresses(family);
  return all.empty() ? loopback_address(family) : all.front().address;
}

}  // namespace farblock::net
