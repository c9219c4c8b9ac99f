// What a controller shows to its host.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "protocol/nvme/limits.h"
#include "protocol/nvme/names.h"
#include "target/nvmf/address.h"

namespace farblock::target::nvmf {

/// The facts that hold for a controller's whole life.
struct ControllerInfo {
  std::uint16_t id = 0;
  TransportType transport = TransportType::kTcp;
  std::string subsystem_nqn;   ///< nvme::kDiscoveryNqn makes it a discovery controller.
  std::uint64_t identity = 0;  ///< The volume's.
  std::uint32_t block_size_bytes = 512;
  nvme::Uuid host_id{};
  std::uint32_t keep_alive_ms = 0;                   ///< From the Connect command.
  std::uint32_t max_io_queues = nvme::kMaxIoQueues;  ///< At least 1.

  [[nodiscard]] bool is_discovery() const { return subsystem_nqn == nvme::kDiscoveryNqn; }
};

struct NamespaceState {
  std::uint64_t size_bytes = 0;
  bool write_protected = false;
  bool optimized = true;  ///< The path's ANA state. Otherwise it is non-optimized.
  bool active = true;     ///< Otherwise Identify shows no namespace.
};

/// One way to reach one subsystem.
struct DiscoveryEntry {
  /// TLS is never shown as optional, because libnvme 1.16.2 would then use --concat.
  enum class Tls : std::uint8_t { kNone, kRequired };

  std::string subsystem_nqn;  ///< nvme::kDiscoveryNqn for a port of the discovery service itself.
  TransportType transport = TransportType::kTcp;
  std::uint16_t port_id = 0;
  std::string host;  ///< A numeric IPv4 or IPv6 address, and no wildcard.
  std::uint16_t port = 0;
  Tls tls = Tls::kNone;  ///< Unless it is kNone, `nvme connect-all` connects with TLS.

  bool operator==(const DiscoveryEntry&) const = default;
};

/// The entries of a pool's volumes. Every discovery controller keeps them, so they are kept small.
struct PoolDiscovery {
  std::vector<DiscoveryEntry> ways;  ///< One for each port, with no subsystem.
  std::vector<std::uint64_t> ids;    ///< Each gives an NQN; see nvme::default_nqn().

  [[nodiscard]] std::size_t size() const { return ways.size() * ids.size(); }
  [[nodiscard]] DiscoveryEntry at(std::size_t index) const {
    DiscoveryEntry entry = ways[index % ways.size()];
    entry.subsystem_nqn = nvme::default_nqn(ids[index / ways.size()]);
    return entry;
  }
  bool operator==(const PoolDiscovery&) const = default;
};

}  // namespace farblock::target::nvmf
