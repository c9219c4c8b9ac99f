#include "fabric/providers/ucx/ucp/devices.h"

#include <glob.h>
#include <net/if_arp.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "fabric/providers/host.h"
#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

// Returns "" if there is no route.
std::string interface_towards(const os::IpAddress& peer) {
  const auto source = local_address_towards(peer);
  return source ? interface_with(*source) : "";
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

// Lists each port as ",DEVICE:PORT".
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
  const std::string type = first_word_in(fmt::format("/sys/class/net/{}/type", interface));
  return type == std::to_string(ARPHRD_INFINIBAND) ||
         std::ranges::any_of(paths_matching("/sys/class/infiniband/*/ports/*/gid_attrs/ndevs/*"),
                             [&](const auto& entry) { return first_word_in(entry) == interface; });
}

}  // namespace

// Linux's rdma_cm takes a loopback address for the wildcard.
bool may_use_rdma(std::span<const os::IpAddress> near) {
  return !stays_on_loopback(near) && !rdma_ports().empty();
}

bool on_rdma_device(std::span<const os::IpAddress> near) {
  if (!may_use_rdma(near)) return false;
  return near.empty() || std::ranges::any_of(near, [](const os::IpAddress& address) {
           return address.is_wildcard() || has_rdma(interface_towards(address));
         });
}

bool stays_on_loopback(std::span<const os::IpAddress> near) {
  return !near.empty() && std::ranges::all_of(near, &os::IpAddress::is_loopback);
}

std::string devices_near(std::span<const os::IpAddress> near) {
  if (stays_on_loopback(near)) return "lo";
  std::string list;
  for (const os::IpAddress& address : near) {
    if (address.is_wildcard()) return {};
    const std::string name = interface_towards(address);
    if (name.empty() || (list + ",").find("," + name + ",") != std::string::npos) continue;
    list += "," + name;
  }
  return list.empty() ? list : list.substr(1) + rdma_ports();
}

}  // namespace farblock::fabric::ucx
