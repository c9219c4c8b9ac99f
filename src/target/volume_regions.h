// A RAM volume's memory, registered with each of the target's fabric domains.
#pragma once

#include <vector>

#include "export/exported_volume.h"
#include "farblock/fabric_memory.h"

namespace farblock::target {

struct VolumeRegions final : exports::MemoryRegistration {
  /// For ExportedVolume::Setup.
  static exports::ExportedVolume::RegisterMemory register_with(std::vector<fabric::Domain> domains);
  /// Null unless the volume is in RAM. `domain` is an index into the list above.
  static const fabric::Region* find(const exports::ExportedVolume::SizeSnapshot& size,
                                    std::size_t domain) {
    return size.memory ? &static_cast<const VolumeRegions&>(*size.memory).regions[domain] : nullptr;
  }

  std::vector<fabric::Region> regions;
};

}  // namespace farblock::target
