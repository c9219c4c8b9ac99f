// Reads the discovery log of an NVMe/TCP target, as `nvme discover` does, with no kernel driver.
//
// It connects to no subsystem, because that would take a volume's claim. So it learns no volume's
// name or size.
#pragma once

#include <string>
#include <vector>

#include "os/clock.h"
#include "os/socket/socket.h"

namespace farblock::tools {

/// One way to reach one subsystem.
struct DiscoveredPath {
  std::string nqn;
  bool is_rdma = false;  ///< Otherwise it is TCP.
  os::IpAddress address;
};

/// The name in /etc/nvme/hostnqn, or a fixed one if this machine has none.
std::string own_host_nqn();

/// Returns the paths over TCP and RDMA that the target shows to `host_nqn`, in the log's order.
/// Blocks, for at most `timeout` at each step. Errors: kAccessDenied if the target refuses the
/// host or asks for a key; kProtocol; those of the connection.
Result<std::vector<DiscoveredPath>> discover(const std::string& host, std::uint16_t port,
                                             const std::string& host_nqn, Duration timeout);

}  // namespace farblock::tools
