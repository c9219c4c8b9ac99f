// Registering a RAM volume's memory.
#include "target/volume_regions.h"

#include "fabric/core/zero_copy_send.h"
#include "os/error.h"
#include "target/share.h"

namespace farblock::target {

exports::ExportedVolume::RegisterMemory VolumeRegions::register_with(
    std::vector<fabric::Domain> domains) {
  return [all = std::move(domains)](
             volume::Volume& volume,
             std::span<std::byte> memory) -> Result<std::unique_ptr<MemoryRegistration>> {
    auto registered = std::make_unique<VolumeRegions>();
    for (const fabric::Domain& domain : all) {
      if (pins_pages(domain)) volume.keep_pages();
      auto region = domain.register_memory(memory);
      FARBLOCK_TRY(region);
      fabric::allow_zero_copy_send(*region);  // The read is still in flight for its initiator.
      registered->regions.push_back(std::move(*region));
    }
    return std::unique_ptr<MemoryRegistration>(std::move(registered));
  };
}

}  // namespace farblock::target
