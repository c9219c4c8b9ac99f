// A RAM volume's memory or staging memory, registered with each of the target's fabric domains.
#pragma once

#include <vector>

#include "export/staging/staging_pool.h"
#include "farblock/fabric_memory.h"

namespace farblock::target {

struct DomainRegions final : exports::MemoryRegistration {
  static exports::ExportedVolume::RegisterMemory for_volumes(std::vector<fabric::Domain> domains);
  /// `domains` must outlive the result.
  static exports::StagingPool::RegisterMemory for_staging(std::span<const fabric::Domain> domains);
  /// `memory` must come from one of the above, and `domain` is an index into its list.
  static const fabric::Region& find(const MemoryRegistration& memory, std::size_t domain) {
    return static_cast<const DomainRegions&>(memory).regions[domain];
  }

  std::vector<fabric::Region> regions;
};

}  // namespace farblock::target
