// Asks the kernel which interface reaches an address, and which RDMA ports there are.
#include "fabric/ucx/devices.h"

#include <glob.h>
#include <ifaddrs.h>

#include <algorithm>
#include <string_view>

#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

// Connecting a datagram socket sends nothing, and makes the kernel pick the route.
std::string source_host_for(const os::IpAddress& address) {
  const os::Fd probe(socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  os::IpAddress source;
  socklen_t size = sizeof(source.storage);
  if (!probe || connect(probe.get(), address.get(), address.size()) != 0 ||
      getsockname(probe.get(), reinterpret_cast<sockaddr*>(&source.storage), &size) != 0) {
    return {};
  }
  return source.host();
}

std::string interface_of(const std::string& host) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return {};
  std::string name;
  for (const ifaddrs* entry = all; entry != nullptr && name.empty(); entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    if (os::IpAddress::from(entry->ifa_addr).host() == host) name = entry->ifa_name;
  }
  freeifaddrs(all);
  return name.substr(0, name.find(':'));  // Without an alias's label.
}

// Each as ",DEVICE:PORT".
std::string rdma_ports() {
  constexpr std::string_view kFolder = "/sys/class/infiniband/";
  std::string list;
  glob_t found{};
  if (glob(fmt::format("{}*/ports/*", kFolder).c_str(), 0, nullptr, &found) == 0) {
    for (const char* path : std::span(found.gl_pathv, found.gl_pathc)) {
      const std::string_view rest = path + kFolder.size();
      list +=
          fmt::format(",{}:{}", rest.substr(0, rest.find('/')), rest.substr(rest.rfind('/') + 1));
    }
  }
  globfree(&found);
  return list;
}

}  // namespace

bool stays_on_loopback(std::span<const os::IpAddress> near) {
  return !near.empty() && std::ranges::all_of(near, &os::IpAddress::is_loopback);
}

std::string devices_near(std::span<const os::IpAddress> near) {
  if (stays_on_loopback(near)) return "lo";
  std::string list;
  for (const os::IpAddress& address : near) {
    if (address.is_wildcard()) return {};
    const std::string name = interface_of(source_host_for(address));
    if (name.empty() || (list + ",").find("," + name + ",") != std::string::npos) continue;
    list += "," + name;
  }
  return list.empty() ? list : list.substr(1) + rdma_ports();
}

}  // namespace farblock::fabric::ucx
