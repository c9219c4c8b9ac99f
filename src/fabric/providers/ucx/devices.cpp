// Asks the kernel which interface reaches an address, and which RDMA ports there are.
#include "fabric/providers/ucx/devices.h"

#include <glob.h>
#include <ifaddrs.h>
#include <net/if_arp.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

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

std::vector<std::filesystem::path> paths_matching(const char* pattern) {
  std::vector<std::filesystem::path> paths;
  glob_t found{};
  if (glob(pattern, 0, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

// Empty if it cannot be read, as an unused entry of a port's table cannot.
std::string first_word_of(const std::filesystem::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

// Each as ",DEVICE:PORT".
std::string rdma_ports() {
  std::string list;
  for (const auto& port : paths_matching("/sys/class/infiniband/*/ports/*")) {
    const std::filesystem::path device = port.parent_path().parent_path();
    list += fmt::format(",{}:{}", device.filename().string(), port.filename().string());
  }
  return list;
}

// A RoCE port lists its interfaces, with their bonds and VLANs. InfiniBand's have their own type.
bool has_rdma(const std::string& interface) {
  if (interface.empty()) return false;
  const std::string type = first_word_of(fmt::format("/sys/class/net/{}/type", interface));
  return type == std::to_string(ARPHRD_INFINIBAND) ||
         std::ranges::any_of(paths_matching("/sys/class/infiniband/*/ports/*/gid_attrs/ndevs/*"),
                             [&](const auto& entry) { return first_word_of(entry) == interface; });
}

}  // namespace

// Linux's rdma_cm takes a loopback address for the wildcard.
bool may_use_rdma(std::span<const os::IpAddress> near) {
  return !stays_on_loopback(near) && !rdma_ports().empty();
}

bool on_rdma_device(std::span<const os::IpAddress> near) {
  if (!may_use_rdma(near)) return false;
  return near.empty() || std::ranges::any_of(near, [](const os::IpAddress& address) {
           return address.is_wildcard() || has_rdma(interface_of(source_host_for(address)));
         });
}

bool stays_on_loopback(std::span<const os::IpAddress> near) {
  return !near.empty() && std::ranges::all_of(near, &os::IpAddress::is_loopback);
}

bool is_on_an_interface(const os::IpAddress& address) {
  return !interface_of(address.host()).empty();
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
