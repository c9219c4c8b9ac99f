#include "cli/disk/listed_volume.h"

#include <algorithm>

#include "fabric/setup/address.h"
#include "os/error.h"
#include "os/socket/socket.h"
#include "service/log/log_text.h"

namespace farblock::cli {
namespace {

// For a wildcard listener the target only guesses an address. The one that has just led to it from
// another machine is better, unless RDMA needs another network than that connection did.
void prefer_reached_host(target::nvmf::Address& address, const fabric::Address& reached) {
  if (reached.host.empty()) return;
  if (address.transport == target::nvmf::TransportType::kRdma && reached.scheme == "tcp") return;
  const bool takes_ipv6 = address.host.find(':') != std::string::npos;
  const auto ips = os::resolve(reached.host, 0).value_or(std::vector<os::IpAddress>());
  const auto usable = std::ranges::find_if(ips, [&](const os::IpAddress& ip) {
    return !ip.is_loopback() && !ip.is_wildcard() && (takes_ipv6 || ip.family() == AF_INET);
  });
  if (usable != ips.end()) address.host = usable->host();
}

}  // namespace

Json optional_json(const std::optional<std::uint64_t>& number) {
  return number ? Json(*number) : Json();
}

Json ListedVolume::json() const {
  const VolumeInfo info = entry ? initiator::volume_info(*entry) : VolumeInfo{};
  const auto known = [this](const auto& value) { return entry ? Json(value) : Json(); };
  return Json::object({{"name", known(info.name)},
                       {"size_bytes", known(info.size_bytes)},
                       {"block_size_bytes", known(info.block_size_bytes)},
                       {"read_only", known(info.read_only)},
                       {"shared", known(info.shared)},
                       {"in_ram", known(info.in_ram)},
                       {"used_bytes", optional_json(info.used_bytes)},
                       {"free_bytes", entry ? optional_json(entry->free_bytes) : Json()},
                       {"in_pool", known(info.in_pool)},
                       {"is_snapshot", known(info.is_snapshot)},
                       {"origin", info.origin.empty() ? Json() : Json(info.origin)},
                       {"nvme", nvme.json()}});
}

Result<ListedVolumes> listed_volumes(const initiator::VolumeList& list, bool has_key) {
  const auto reached = fabric::Address::parse(list.target);
  FARBLOCK_TRY(reached);
  std::vector<target::nvmf::Address> addresses;
  for (const protocol::NvmeListener& listener : list.listing.nvme_listeners) {
    auto address = target::nvmf::Address::parse(listener.address);
    if (!address) continue;  // A later version may have more transports.
    if (listener.is_wildcard) prefer_reached_host(*address, *reached);
    addresses.push_back(std::move(*address));
  }
  ListedVolumes volumes;
  for (const protocol::ListEntry& entry : list.listing.volumes) {
    volumes.push_back({entry, {entry.nqn, addresses, has_key}});
  }
  return volumes;
}

void print_nvme_commands(const ListedVolumes& volumes) {
  bool needs_secrets = false;
  for (const auto& [entry, nvme] : volumes) {
    if (nvme.nqn.empty() || nvme.addresses.empty()) continue;
    if (entry) print_out("\nNVMe hosts reach {} with:\n", service::one_line(entry->name));
    for (const std::string& command : nvme.connect_commands()) {
      print_out("{}{}\n", entry ? "  " : "", service::one_line(command));
    }
    needs_secrets = nvme.needs_secrets;
  }
  if (needs_secrets) print_out("\nThe target has keys, so {}.\n", service::kSecretsHint);
}

}  // namespace farblock::cli
