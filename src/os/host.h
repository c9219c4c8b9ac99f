// What the kernel says about this host.
#pragma once

#include <sys/sysinfo.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdint>
#include <fstream>
#include <string>

namespace farblock::os {

inline std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size());
  return host.data();
}

/// Differs after each restart of the host. Empty if it is not known.
inline std::string boot_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

/// RAM and swap together; 0 if that is not known.
inline std::uint64_t host_memory_bytes() {
  struct sysinfo host {};
  return sysinfo(&host) == 0 ? (std::uint64_t{host.totalram} + host.totalswap) * host.mem_unit : 0;
}

}  // namespace farblock::os
