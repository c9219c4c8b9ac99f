#include "fabric/providers/verbs/domain.h"

#include <algorithm>

#include "fabric/providers/host.h"
#include "fabric/providers/verbs/device/topology.h"
#include "fabric/providers/verbs/worker.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

using Devices = std::vector<Device*>;

Result<Devices> devices_named(const Devices& all, const std::string& name) {
  std::string known;
  for (Device* device : all) {
    if (device->has_name(name)) return Devices{device};
    const std::string address = device->pci_address();
    known += fmt::format("{}{}{}", known.empty() ? "" : ", ", device->name(),
                         address.empty() ? "" : " (" + address + ")");
  }
  return fail(Errc::kNotFound, "there is no RDMA device '{}'; choose from {}", printable(name),
              known);
}

Result<Devices> devices_near(const Devices& all, std::span<const os::IpAddress> near) {
  Devices chosen;
  for (const os::IpAddress& address : near) {
    if (address.is_wildcard() || address.is_loopback()) return all;
    const auto local = local_address_towards(with_port(address, 1));
    if (!local) continue;
    const ibv_context* context = device_of(*local);
    for (Device* device : all) {
      if ((device->context() == context || can_have_address(*device, *local)) &&
          std::count(chosen.begin(), chosen.end(), device) == 0) {
        chosen.push_back(device);
      }
    }
  }
  if (near.empty()) return all;
  if (!chosen.empty()) return chosen;
  return fail(Errc::kNotFound,
              "no RDMA device has or reaches the address {}; `farblock doctor` lists theirs",
              near.front().host());
}

void log_paging_mode(Device& device, const LogCallback& on_log) {
  if (!on_log || !device.is_first_use()) return;
  log(on_log, LogLevel::kInfo, "{} {}", device.name(),
      device.pages_on_demand() ? "pages shared memory on demand"
                               : "has no on-demand paging, so registered memory is pinned");
}

}  // namespace

Result<std::unique_ptr<ProviderDomain>> VerbsDomain::open(std::span<const os::IpAddress> near,
                                                          const DomainOptions& options) {
  if (options.ack_timeout && options.ack_timeout->count() <= 0) {
    return fail(Errc::kInvalidArgument, "the ACK timeout must be at least 1 ms");
  }
  const Result<Devices> all = Device::all();
  FARBLOCK_TRY(all);
  const bool named = !options.device.empty();
  const Result<Devices> chosen =
      named ? devices_named(*all, options.device) : devices_near(*all, near);
  FARBLOCK_TRY(chosen);
  auto domain = std::make_unique<VerbsDomain>(options);
  for (Device* device : *chosen) {
    const std::size_t index = domain->pds_.size();
    FARBLOCK_TRY(assign(domain->pds_.emplace_back(), ProtectionDomain::open(*device, index)));
    log_paging_mode(*device, options.log);
  }
  if (named) domain->named_device_addresses_ = chosen->front()->addresses();
  return domain;
}

Result<std::unique_ptr<ProviderWorker>> VerbsDomain::create_worker() {
  return VerbsWorker::create(*this);
}

Result<std::unique_ptr<Registration>> VerbsDomain::register_memory(std::span<std::byte> memory,
                                                                   const RegionOptions& options) {
  return VerbsRegistration::create(pds_, memory, options, options_.relaxed_ordering);
}

Result<const ProtectionDomain*> VerbsDomain::pd_for(ibv_context* device) const {
  for (const ProtectionDomain& pd : pds_) {
    if (pd.device->context() == device) return &pd;
  }
  return fail(Errc::kInvalidArgument,
              "that address is served by {}, and we use {}; choose another address or device",
              ibv_get_device_name(device->device), pds_.front().device->name());
}

Result<os::IpAddress> VerbsDomain::first_address() const {
  for (const ProtectionDomain& pd : pds_) {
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
