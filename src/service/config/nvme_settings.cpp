#include "service/config/nvme_settings.h"

#include <algorithm>
#include <map>

#include "protocol/nvme/names.h"
#include "target/nvmf/address.h"

namespace farblock::service {
namespace {

constexpr std::string_view kNqnOption = "nqn=";
constexpr std::string_view kHostsOption = "hosts=";

Result<> set_nqn(const std::string& nqn, target::NvmeAccess& into) {
  if (!into.nqn.empty()) return fail(Errc::kInvalidArgument, "a volume has one NQN; give nqn once");
  if (const Result<> valid = nvme::check_subsystem_nqn(nqn); !valid) {
    return fail(valid.error(), "'{}' cannot be a volume's NQN", printable(nqn));
  }
  into.nqn = nqn;
  return {};
}

// A host's address or DNS name in the list would match no host, and nothing would say why.
Result<> add_listed_host(const std::string& nqn, target::NvmeAccess& into) {
  if (!nqn.starts_with("nqn.")) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a host's NQN; give the name that `nvme show-hostnqn` prints on that "
                "host, which starts with nqn.",
                printable(nqn));
  }
  if (nqn.find("+nqn.") != std::string::npos || nqn.find(",nqn.") != std::string::npos) {
    return fail(Errc::kInvalidArgument,
                "'{}' is several NQNs in one; write hosts=NQN+NQN in a flag, and "
                "hosts = [\"NQN\", \"NQN\"] in a file",
                printable(nqn));
  }
  if (const Result<> valid = nvme::check_host_nqn(nqn); !valid) {
    return fail(valid.error(), "'{}' is not a host's NQN", printable(nqn));
  }
  if (std::ranges::count(into.hosts, nqn) == 0) into.hosts.push_back(nqn);
  return {};
}

Result<> check_nvme_access(const VolumeSettings& volume, const target::AccessConfig& access,
                           bool has_listener, bool in_file) {
  if (!has_listener) {
    return fail(Errc::kInvalidArgument, "{} is for NVMe hosts, and nothing listens for them; {}",
                volume.nvme.nqn.empty() ? "hosts" : "nqn",
                in_file ? "add \"nvme+tcp://HOST\" to listen" : "add --listen nvme+tcp://HOST");
  }
  // Without keys, the listeners' own check has asked for --insecure where it is needed.
  if (!volume.nvme.hosts.empty() && !access.keys.empty() && !access.insecure) {
    return fail(Errc::kInvalidArgument,
                "its hosts would get in with no key, and anyone can give a host's NQN; remove "
                "hosts and give each host its secrets with `farblock nvme-secrets`, or accept that "
                "with {}",
                in_file ? "insecure = true (--insecure)" : "--insecure");
  }
  return {};
}

}  // namespace

bool is_nvme_option(std::string_view option) {
  return option.starts_with(kNqnOption) || option.starts_with(kHostsOption);
}

Result<> read_nvme_option(const std::string& option, target::NvmeAccess& into) {
  if (option.starts_with(kNqnOption)) return set_nqn(option.substr(kNqnOption.size()), into);
  for (std::size_t start = kHostsOption.size(); start <= option.size();) {
    const std::string nqn = option.substr(start, option.find('+', start) - start);
    if (nqn.empty()) {
      return fail(Errc::kInvalidArgument, "a host's NQN is missing; write hosts=NQN+NQN");
    }
    FARBLOCK_TRY(add_listed_host(nqn, into));
    start += nqn.size() + 1;
  }
  return {};
}

void declare_nvme_keys(SettingTable& table, target::NvmeAccess& into) {
  table.custom("nqn", "NQN", "",
               [&into](const Value& value) { return set_nqn(value.text(), into); });
  table
      .custom("hosts", "NQN", "",
              [&into](const Value& value) { return add_listed_host(value.text(), into); })
      .repeated();
}

Result<> finish_nvme_access(ServedVolumes& served, const std::vector<std::string>& listeners,
                            bool in_file) {
  const bool has_listener = std::ranges::any_of(listeners, target::nvmf::Address::is_meant);
  std::map<std::string_view, std::string_view> volume_of_nqn;
  for (const VolumeSettings& volume : served.volumes) {
    if (volume.nvme == target::NvmeAccess()) continue;
    const Result<> usable = check_nvme_access(volume, served.access, has_listener, in_file);
    if (!usable) return fail(usable.error(), "{} {}", volume.location, volume.name);
    const auto [first, is_new] = volume_of_nqn.emplace(volume.nvme.nqn, volume.name);
    if (!is_new && !volume.nvme.nqn.empty()) {
      return fail(Errc::kInvalidArgument, "{}: {} and {} both have the NQN {}; give each its own",
                  volume.location, first->second, volume.name, volume.nvme.nqn);
    }
    served.access.nvme.emplace(volume.name, volume.nvme);
  }
  return {};
}

}  // namespace farblock::service
