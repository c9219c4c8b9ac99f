#include "target/domain_regions.h"

#include "fabric/core/zero_copy_send.h"
#include "fabric/setup/providers.h"
#include "os/error.h"

namespace farblock::target {

exports::RegisterMemory DomainRegions::in(std::vector<fabric::Domain> domains,
                                          nvmf::Transports transports) {
  using Registration = std::unique_ptr<exports::MemoryRegistration>;
  return [all = std::move(domains), nvme_transports = std::move(transports)](
             std::span<std::byte> memory, volume::Volume* volume) -> Result<Registration> {
    auto registered = std::make_unique<DomainRegions>();
    registered->memory = memory;
    for (std::size_t i = 0; i < nvme_transports.size(); ++i) {
      if (!nvme_transports[i]) continue;
      FARBLOCK_TRY(
          assign(registered->nvme[i], nvme_transports[i]->register_memory(memory, volume)));
      registered->pins_pages |= registered->nvme[i] && registered->nvme[i]->pins_pages;
    }
    for (const fabric::Domain& domain : all) {
      registered->pins_pages |= fabric::capabilities_of(domain.scheme()).uses_device;
      if (volume != nullptr && registered->pins_pages) volume->keep_pages();
      auto region = domain.register_memory(memory);
      FARBLOCK_TRY(region);
      // A volume's bytes may change until they are sent, since the client's read is in flight.
      if (volume != nullptr) fabric::allow_zero_copy_send(*region);
      registered->regions.push_back(std::move(*region));
    }
    return Registration(std::move(registered));
  };
}

}  // namespace farblock::target
