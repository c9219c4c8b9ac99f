// Registering memory with the fabric.
#include "target/domain_regions.h"

#include "fabric/core/zero_copy_send.h"
#include "fabric/setup/providers.h"
#include "os/error.h"

namespace farblock::target {
namespace {

// `volume` is null for staging memory.
Result<std::unique_ptr<exports::MemoryRegistration>> register_with_each(
    std::span<const fabric::Domain> domains, std::span<std::byte> memory, volume::Volume* volume) {
  auto registered = std::make_unique<DomainRegions>();
  for (const fabric::Domain& domain : domains) {
    registered->pins_pages |= fabric::capabilities_of(domain.scheme()).uses_device;
    if (volume != nullptr && registered->pins_pages) volume->keep_pages();
    auto region = domain.register_memory(memory);
    FARBLOCK_TRY(region);
    // A volume's bytes may change until they are sent, since the client's read is still in flight.
    if (volume != nullptr) fabric::allow_zero_copy_send(*region);
    registered->regions.push_back(std::move(*region));
  }
  return std::unique_ptr<exports::MemoryRegistration>(std::move(registered));
}

}  // namespace

exports::ExportedVolume::RegisterMemory DomainRegions::for_volumes(
    std::vector<fabric::Domain> domains) {
  return [all = std::move(domains)](volume::Volume& volume, std::span<std::byte> memory) {
    return register_with_each(all, memory, &volume);
  };
}

exports::StagingPool::RegisterMemory DomainRegions::for_staging(
    std::span<const fabric::Domain> domains) {
  return [=](std::span<std::byte> memory) { return register_with_each(domains, memory, nullptr); };
}

}  // namespace farblock::target
