#include "fabric/providers/verbs/domain.h"

#include "fabric/providers/host.h"
#include "fabric/providers/verbs/worker.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

void log_paging_mode(Device& device, const LogCallback& on_log) {
  if (!on_log || !device.is_first_use()) return;
  log(on_log, LogLevel::kInfo, "{} {}", device.name(),
      device.pages_on_demand() ? "pages shared memory on demand"
                               : "has no on-demand paging, so registered memory is pinned");
}

}  // namespace

Result<std::unique_ptr<ProviderDomain>> VerbsDomain::open(std::span<const os::IpAddress> near,
                                                          const DomainOptions& options) {
  auto devices = DeviceSet::open(near, options);
  FARBLOCK_TRY(devices);
  auto domain = std::make_unique<VerbsDomain>(std::move(*devices));
  for (const ProtectionDomain& pd : domain->devices_.pds())
    log_paging_mode(*pd.device, options.log);
  if (!options.device.empty()) {
    domain->named_device_addresses_ = domain->devices_.pds().front().device->addresses();
  }
  return domain;
}

Result<std::unique_ptr<ProviderWorker>> VerbsDomain::create_worker() {
  return VerbsWorker::create(*this);
}

Result<std::unique_ptr<Registration>> VerbsDomain::register_memory(std::span<std::byte> memory,
                                                                   const RegionOptions& options) {
  return VerbsRegistration::create(devices_.pds(), memory, options,
                                   this->options().relaxed_ordering);
}

Result<os::IpAddress> VerbsDomain::first_address() const {
  for (const ProtectionDomain& pd : devices_.pds()) {
    const std::vector<os::IpAddress> addresses = pd.device->addresses();
    if (!addresses.empty()) return addresses.front();
  }
  return fail(Errc::kNotFound, "no RDMA device has an IP address; give its interface one");
}

std::optional<os::IpAddress> VerbsDomain::source_towards(const os::IpAddress& peer) const {
  if (named_device_addresses_.empty()) return std::nullopt;
  const auto routed = local_address_towards(with_port(peer, 1));
  std::optional<os::IpAddress> best;
  for (const os::IpAddress& own : named_device_addresses_) {
    if (routed && own.host() == routed->host()) return own;
    if (!best && own.family() == peer.family()) best = own;
  }
  return best;
}

}  // namespace farblock::fabric::verbs
