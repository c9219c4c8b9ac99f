#include "target/nvmf/usable_address.h"

#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "net/outward_address.h"

namespace farblock::target::nvmf {
namespace {

// A RoCE device names its interfaces, which include bonds and VLANs, in its table of GIDs.
std::set<std::string> roce_interfaces() {
  std::set<std::string> names;
  glob_t found{};
  if (glob("/sys/class/infiniband/*/ports/*/gid_attrs/ndevs/*", GLOB_NOSORT, nullptr, &found) ==
      0) {
    for (const char* path : std::span(found.gl_pathv, found.gl_pathc)) {
      names.insert(net::first_word_in(path));
    }
  }
  globfree(&found);
  return names;
}

os::IpAddress choose_for_wildcard(const Port& port) {
  std::vector<net::InterfaceAddress> all = net::outward_addresses(port.address.family());
  if (port.address.family() == AF_INET6) {  // That wildcard takes IPv4 too.
    std::ranges::copy(net::outward_addresses(AF_INET), std::back_inserter(all));
  }
  if (port.transport == TransportType::kRdma) {
    const std::set<std::string> roce = roce_interfaces();
    std::stable_partition(all.begin(), all.end(), [&](const net::InterfaceAddress& entry) {
      const std::string devices = "/sys/class/net/" + entry.interface + "/device/infiniband";
      return roce.contains(entry.interface) || access(devices.c_str(), F_OK) == 0;
    });
  }
  return all.empty() ? net::loopback_address(port.address.family()) : all.front().address;
}

}  // namespace

Address usable_address(const Port& port) {
  const os::IpAddress ip = port.address.is_wildcard() ? choose_for_wildcard(port) : port.address;
  return {port.transport, ip.host(), port.address.port()};
}

}  // namespace farblock::target::nvmf
