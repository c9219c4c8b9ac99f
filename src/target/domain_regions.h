// A RAM volume's memory or staging memory, registered with each of the target's transports.
#pragma once

#include <vector>

#include "export/exported_volume.h"
#include "farblock/fabric_memory.h"
#include "target/nvmf/ports.h"

namespace farblock::target {

struct DomainRegions final : exports::MemoryRegistration {
  static exports::RegisterMemory in(std::vector<fabric::Domain> domains,
                                    nvmf::Transports transports);
  /// `memory` must come from that function, and `domain` is an index into its list.
  static const fabric::Region& find(const MemoryRegistration& memory, std::size_t domain) {
    return static_cast<const DomainRegions&>(memory).regions[domain];
  }

  std::vector<fabric::Region> regions;
  /// By nvmf::TransportType; null for a transport that needs none.
  std::array<std::unique_ptr<MemoryRegistration>, nvmf::kTransportTypes> nvme;
};

}  // namespace farblock::target
