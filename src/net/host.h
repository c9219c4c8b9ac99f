// What transports ask about this machine: its addresses, routes and limits. The functions are
// inline, because a plug-in is not linked with this layer.
#pragma once

#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/resource.h>

#include <fstream>
#include <optional>

#include "os/socket/socket.h"

namespace farblock::net {

inline os::IpAddress with_port(os::IpAddress address, std::uint16_t port) {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  const std::uint16_t stored = htons(port);
  std::memcpy(reinterpret_cast<char*>(&address.storage) + offsetof(sockaddr_in, sin_port), &stored,
              sizeof(stored));
  return address;
}

inline std::optional<os::IpAddress> local_address_of(int socket) {
  os::IpAddress own;
  socklen_t size = sizeof(own.storage);
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&own.storage), &size) != 0) return {};
  return own;
}

/// Returns the source address of the route to `peer`, if there is a route. Sends nothing.
inline std::optional<os::IpAddress> local_address_towards(const os::IpAddress& peer) {
  const os::Fd probe(socket(peer.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || ::connect(probe.get(), peer.get(), peer.size()) != 0) return {};
  return local_address_of(probe.get());
}

struct InterfaceAddress {
  std::string interface;  ///< Without the label of an alias: bond0 for bond0:1.
  unsigned flags = 0;     ///< Such as IFF_RUNNING.
  os::IpAddress address;
};

inline std::vector<InterfaceAddress> interface_addresses() {
  std::vector<InterfaceAddress> found;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return found;
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* raw = entry->ifa_addr;
    if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6)) continue;
    const std::string name = entry->ifa_name;
    found.push_back({name.substr(0, name.find(':')), entry->ifa_flags, os::IpAddress::from(raw)});
  }
  freeifaddrs(all);
  return found;
}

/// Returns "" unless an interface has exactly this address. Loopback does not have 127.0.0.2.
inline std::string interface_with(const os::IpAddress& address) {
  for (const InterfaceAddress& entry : interface_addresses()) {
    if (entry.address.host() == address.host()) return entry.interface;
  }
  return {};
}

/// Reads a sysfs attribute. Returns "" if the file cannot be read.
inline std::string first_word_in(const std::string& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

/// Returns RLIM_INFINITY if there is no limit.
inline std::uint64_t memlock_limit_bytes() {
  rlimit limit{};
  return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

}  // namespace farblock::net
