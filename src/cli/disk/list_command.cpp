// `farblock list`.
#include <algorithm>
#include <map>

#include "cli/commands.h"
#include "cli/disk/listed_volume.h"
#include "cli/tool_flags.h"
#include "os/text/shell.h"
#include "os/text/units.h"
#include "protocol/nvme/names.h"
#include "service/log/log_text.h"
#include "tools/discovery/discovery.h"

namespace farblock::cli {
namespace {

using NvmeAddress = target::nvmf::Address;
using target::nvmf::TransportType;

// With more volumes than this, their commands would push the table off the screen.
constexpr std::size_t kMaxVolumesWithCommands = 20;

struct ListedTarget {
  ListedVolumes volumes;
  std::optional<protocol::ListedPool> pool;
};

Result<ListedTarget> list_natively(const QueryFlags& flags) {
  const auto list = initiator::list_volumes_with_nvme(split_at_commas(flags.address), flags.disk);
  FARBLOCK_TRY(list);
  ListedTarget listed{.pool = list->listing.pool};
  FARBLOCK_TRY(assign(listed.volumes, listed_volumes(*list, flags.disk.key.has_value())));
  return listed;
}

Result<ListedTarget> list_by_discovery(const QueryFlags& flags, const std::string& host_nqn) {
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
  return ListedTarget{std::move(volumes)};
}

void print_list_json(const ListedTarget& listed) {
  Json all = Json::array();
  for (const ListedVolume& volume : listed.volumes) all.push(volume.json());
  Json pool;
  if (listed.pool) {
    const std::string& problem = listed.pool->problem;
    pool = Json::object({{"used_bytes", optional_json(listed.pool->used_bytes)},
                         {"free_bytes", optional_json(listed.pool->free_bytes)},
                         {"may_manage", listed.pool->may_manage},
                         {"problem", problem.empty() ? Json() : Json(problem)}});
  }
  Json::object({{"volumes", all}, {"pool", pool}}).print();
}

std::string size_if_known(const std::optional<std::uint64_t>& size_bytes) {
  return size_bytes ? format_size(*size_bytes) : "-";
}

std::string access_of(const protocol::ListEntry& entry) {
  const VolumeInfo volume = initiator::volume_info(entry);
  std::string text = volume.read_only ? "read-only" : "read and write";
  if (!entry.may_attach) text = "none for this key";
  if (volume.shared) text += ", shared";
  if (volume.in_ram) text += ", in RAM";
  if (volume.is_snapshot || !volume.origin.empty()) {
    text += volume.is_snapshot ? ", snapshot" : ", clone";
  }
  return volume.origin.empty() ? text : text + " of " + service::one_line(volume.origin);
}

void print_volume_table(const ListedVolumes& volumes) {
  if (!volumes.front().entry) return;
  std::size_t width = std::string_view("VOLUME").size();
  for (const auto& [entry, nvme] : volumes) {
    if (entry) width = std::max(width, entry->name.size());
  }
  constexpr std::string_view kRow = "{:<{}}  {:>10}  {:>10}  {:>10}  {:>5}  {}\n";
  print_out(kRow, "VOLUME", width, "SIZE", "USED", "FREE", "BLOCK", "ACCESS");
  for (const auto& [entry, nvme] : volumes) {
    if (!entry) continue;
    print_out(kRow, service::one_line(entry->name), width,
              format_size(entry->descriptor.size_bytes), size_if_known(entry->used_bytes),
              size_if_known(entry->free_bytes), entry->descriptor.block_size_bytes.get(),
              access_of(*entry));
  }
}

void print_list_text(const ListedTarget& listed) {
  const auto& [volumes, pool] = listed;
  if (volumes.empty()) {
    print_out("the target has no volume that you may use\n");
  } else {
    print_volume_table(volumes);
  }
  if (pool && pool->used_bytes && pool->free_bytes) {
    print_out("\nThe pool has {} used and {} free.\n", format_size(*pool->used_bytes),
              format_size(*pool->free_bytes));
  }
  if (!pool || volumes.size() <= kMaxVolumesWithCommands) return print_nvme_commands(volumes);
  if (volumes.front().nvme.addresses.empty()) return;
  print_out("\nFor a volume's `nvme connect` commands, add /VOLUME to the address, or --json.\n");
}

}  // namespace

void add_list(Command& program) {
  Command& command = program.subcommand("list", "Show a target's volumes and their space");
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
