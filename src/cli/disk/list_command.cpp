// `farblock list`.
#include <algorithm>
#include <map>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/tool_flags.h"
#include "fabric/setup/address.h"
#include "initiator/native/volume_list.h"
#include "os/text/shell.h"
#include "os/text/units.h"
#include "protocol/nvme/names.h"
#include "service/log/log_text.h"
#include "service/nvme_offer.h"
#include "tools/discovery/discovery.h"

namespace farblock::cli {
namespace {

using NvmeAddress = target::nvmf::Address;
using service::NvmeOffer;
using target::nvmf::TransportType;

struct ListedVolume {
  std::optional<VolumeInfo> info;  // NVMe's discovery does not give it.
  NvmeOffer nvme;
};
using ListedVolumes = std::vector<ListedVolume>;

// For a wildcard listener the target only guesses an address. The one that has just led to it from
// another machine is better, unless RDMA needs another network than that connection did.
void prefer_reached_host(NvmeAddress& address, const fabric::Address& reached) {
  if (reached.host.empty()) return;
  if (address.transport == TransportType::kRdma && reached.scheme == "tcp") return;
  const bool takes_ipv6 = address.host.find(':') != std::string::npos;
  const auto ips = os::resolve(reached.host, 0).value_or(std::vector<os::IpAddress>());
  const auto usable = std::ranges::find_if(ips, [&](const os::IpAddress& ip) {
    return !ip.is_loopback() && !ip.is_wildcard() && (takes_ipv6 || ip.family() == AF_INET);
  });
  if (usable != ips.end()) address.host = usable->host();
}

Result<ListedVolumes> list_natively(const QueryFlags& flags) {
  auto list = initiator::list_volumes_with_nvme(split_at_commas(flags.address), flags.disk);
  FARBLOCK_TRY(list);
  const auto reached = fabric::Address::parse(list->target);
  FARBLOCK_TRY(reached);
  std::vector<NvmeAddress> addresses;
  for (const protocol::NvmeListener& listener : list->nvme_listeners) {
    auto address = NvmeAddress::parse(listener.address);
    if (!address) continue;  // A later version may have more transports.
    if (listener.is_wildcard) prefer_reached_host(*address, *reached);
    addresses.push_back(std::move(*address));
  }
  ListedVolumes volumes;
  for (const VolumeInfo& info : list->volumes) {
    volumes.push_back({info, {list->nqns[info.name], addresses, flags.disk.key.has_value()}});
  }
  return volumes;
}

Result<ListedVolumes> list_by_discovery(const QueryFlags& flags, const std::string& host_nqn) {
  const auto address = NvmeAddress::parse(flags.address);
  FARBLOCK_TRY(address);
  const bool is_rdma = address->transport == TransportType::kRdma;
  if (is_rdma || flags.disk.key) {
    return fail(
        Errc::kInvalidArgument,
        "cannot list {0}{1}; list one of the target's other addresses, run `farblock status` "
        "on its machine, or run `nvme discover -t {2} -a {3} -s {4}`{5}",
        address->to_string(), flags.disk.key ? " with a key" : "", is_rdma ? "rdma" : "tcp",
        os::shell_word(address->host), address->port,
        flags.disk.key ? fmt::format(" and {}", service::kSecretsHint) : "");
  }
  const auto paths = tools::discover(address->host, address->port,
                                     host_nqn.empty() ? tools::own_host_nqn() : host_nqn,
                                     flags.disk.control_timeout);
  if (!paths) return fail(paths.error(), "cannot list {}", address->to_string());
  ListedVolumes volumes;
  std::map<std::string_view, std::size_t> index_of_nqn;
  for (const tools::DiscoveredPath& path : *paths) {
    const auto [entry, is_new] = index_of_nqn.emplace(path.nqn, volumes.size());
    if (is_new) volumes.push_back({.nvme = {.nqn = path.nqn}});
    volumes[entry->second].nvme.addresses.push_back(
        {path.is_rdma ? TransportType::kRdma : TransportType::kTcp, path.address.host(),
         path.address.port()});
  }
  return volumes;
}

void print_list_json(const ListedVolumes& volumes) {
  Json all = Json::array();
  for (const ListedVolume& volume : volumes) {
    const auto known = [&](auto member) {
      return volume.info ? Json(*volume.info.*member) : Json();
    };
    all.push(Json::object({{"name", known(&VolumeInfo::name)},
                           {"size_bytes", known(&VolumeInfo::size_bytes)},
                           {"block_size_bytes", known(&VolumeInfo::block_size_bytes)},
                           {"read_only", known(&VolumeInfo::read_only)},
                           {"shared", known(&VolumeInfo::shared)},
                           {"in_ram", known(&VolumeInfo::in_ram)},
                           {"nvme", volume.nvme.json()}}));
  }
  Json::object({{"volumes", all}}).print();
}

void print_volume_table(const ListedVolumes& listed) {
  std::vector<VolumeInfo> volumes;
  for (const ListedVolume& volume : listed) {
    if (volume.info) volumes.push_back(*volume.info);
  }
  if (volumes.empty()) return;
  std::size_t width = std::string_view("VOLUME").size();
  for (const VolumeInfo& volume : volumes) width = std::max(width, volume.name.size());
  print_out("{:<{}}  {:>10}  {:>5}  ACCESS\n", "VOLUME", width, "SIZE", "BLOCK");
  for (const VolumeInfo& volume : volumes) {
    print_out("{:<{}}  {:>10}  {:>5}  {}{}{}\n", service::one_line(volume.name), width,
              format_size(volume.size_bytes), volume.block_size_bytes,
              volume.read_only ? "read-only" : "read and write", volume.shared ? ", shared" : "",
              volume.in_ram ? ", in RAM" : "");
  }
}

void print_list_text(const ListedVolumes& volumes) {
  if (volumes.empty()) return print_out("the target has no volume that you may use\n");
  print_volume_table(volumes);
  bool needs_secrets = false;
  for (const auto& [info, nvme] : volumes) {
    if (nvme.nqn.empty() || nvme.addresses.empty()) continue;
    if (info) print_out("\nNVMe hosts reach {} with:\n", service::one_line(info->name));
    for (const std::string& command : nvme.connect_commands()) {
      print_out("{}{}\n", info ? "  " : "", service::one_line(command));
    }
    needs_secrets = nvme.needs_secrets;
  }
  if (needs_secrets) print_out("\nThe target has keys, so {}.\n", service::kSecretsHint);
}

}  // namespace

void add_list(Command& program) {
  Command& command = program.subcommand("list", "Show a target's volumes");
  const QueryFlags& flags = add_query_flags(command, "The target");
  auto& host_nqn = command.keep<std::string>();
  command.typed("host-nqn", host_nqn, "NQN",
                "For nvme+tcp, the host to ask as (the one in /etc/nvme/hostnqn)",
                [](const service::Value& value) -> Result<std::string> {
                  FARBLOCK_TRY(nvme::check_host_nqn(value.text()));
                  return value.text();
                });
  command.footer =
      "An address is tcp://HOST[:PORT], rdma://..., ucx://... or shm:SOCKET.\n"
      "nvme+tcp://HOST[:PORT] gives only the `nvme connect` commands, and takes no key.";
  command.action = [&flags, &host_nqn]() -> Result<> {
    const bool is_nvme = NvmeAddress::is_meant(flags.address);
    if (!is_nvme && !host_nqn.empty()) {
      return fail(Errc::kInvalidArgument, "--host-nqn is for nvme+tcp:// addresses; leave it out");
    }
    const auto volumes = is_nvme ? list_by_discovery(flags, host_nqn) : list_natively(flags);
    FARBLOCK_TRY(volumes);
    (flags.json ? print_list_json : print_list_text)(*volumes);
    return {};
  };
}

}  // namespace farblock::cli
