#include "net/rdma/device/device_set.h"

#include <algorithm>

#include "net/host.h"
#include "net/rdma/device/topology.h"
#include "os/error.h"

namespace farblock::net::rdma {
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

}  // namespace

Result<DeviceSet> DeviceSet::open(std::span<const os::IpAddress> near, const Options& options) {
  if (options.ack_timeout && options.ack_timeout->count() <= 0) {
    return fail(Errc::kInvalidArgument, "the ACK timeout must be at least 1 ms");
  }
  const Result<Devices> all = Device::all();
  FARBLOCK_TRY(all);
  const Result<Devices> chosen =
      options.device.empty() ? devices_near(*all, near) : devices_named(*all, options.device);
  FARBLOCK_TRY(chosen);
  DeviceSet set;
  set.options_ = options;
  for (Device* device : *chosen) {
    const std::size_t index = set.pds_.size();
    FARBLOCK_TRY(assign(set.pds_.emplace_back(), ProtectionDomain::open(*device, index)));
  }
  return set;
}

Result<const ProtectionDomain*> DeviceSet::pd_for(ibv_context* device) const {
  for (const ProtectionDomain& pd : pds_) {
    if (pd.device->context() == device) return &pd;
  }
  return fail(Errc::kInvalidArgument,
              "that address is served by {}, and we use {}; choose another address or device",
              ibv_get_device_name(device->device), pds_.front().device->name());
}

}  // namespace farblock::net::rdma
