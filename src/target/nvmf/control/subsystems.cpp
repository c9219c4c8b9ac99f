#include "target/nvmf/control/subsystems.h"

#include <algorithm>

#include "export/on_demand/on_demand.h"
#include "os/error.h"

namespace farblock::target::nvmf {
namespace {

// Nothing if the host cannot be expected to reach the port.
std::optional<std::string> address_for_host(const Port& port, const ConnectionInfo& link) {
  const os::IpAddress& reached = link.local;
  if (port.address.is_loopback() && !reached.is_loopback()) return std::nullopt;
  if (port.address.is_wildcard() && port.id != link.port_id) {
    // A wildcard of IPv6 stands for the addresses of IPv4 too. No RDMA device is on loopback.
    if (port.address.family() == AF_INET && reached.family() != AF_INET) return std::nullopt;
    if (port.transport == TransportType::kRdma && reached.is_loopback()) return std::nullopt;
  }
  const std::string address = (port.address.is_wildcard() ? reached : port.address).host();
  return address.substr(0, address.find('%'));  // The name of our interface means nothing there.
}

}  // namespace

void Subsystems::update() {
  volume_by_nqn_.clear();
  nqn_by_name_.clear();
  taken_ids_.clear();
  opening_ = volumes_.opening();
  const std::set<std::uint64_t> reported = std::exchange(left_out_, {});
  // Where two want one NQN, it goes to the one whose identity gives it, and then to the older one.
  std::vector<const exports::ExportedVolume*> served = volumes_.served();
  std::ranges::sort(served, {}, [this](const exports::ExportedVolume* volume) {
    return std::pair(!admission_.chosen_nqn(volume->name).empty(), volume->id);
  });
  for (const exports::ExportedVolume* volume : served) {
    std::string nqn = admission_.chosen_nqn(volume->name);
    if (nqn.empty()) nqn = nvme::default_nqn(volume->volume->info().identity);
    const auto [owner, is_new] = volume_by_nqn_.emplace(nqn, volume);
    if (is_new) {
      if (const auto id = nvme::identity_in(nqn)) taken_ids_.insert(*id);
      nqn_by_name_.emplace(volume->name, std::move(nqn));
      continue;
    }
    left_out_.insert(volume->id);
    if (reported.contains(volume->id)) continue;
    log(log_, LogLevel::kError,
        "volume {} is not offered to NVMe hosts, because volume {} has the same NQN, {}; give it "
        "an nqn= of its own",
        volume->name, owner->second->name, nqn);
  }
}

const Port& Subsystems::port_of(const Host& host) const {
  const auto found = std::ranges::find(ports_, host.link.port_id, &Port::id);
  FARBLOCK_ASSERT(found != ports_.end());
  return *found;
}

std::string Subsystems::nqn_of(const std::string& volume) const {
  if (const exports::Offer offer = volumes_.offers().find(volume)) {
    return owns_nqn(*offer) ? nvme::default_nqn(offer->settings.id) : "";
  }
  const auto found = nqn_by_name_.find(volume);
  return found == nqn_by_name_.end() ? "" : found->second;
}

const exports::ExportedVolume* Subsystems::volume_of(const std::string& nqn) const {
  const auto found = volume_by_nqn_.find(nqn);
  if (found != volume_by_nqn_.end()) return found->second;
  const std::string* const name = name_of(nqn);
  const exports::ExportState* state =
      name != nullptr ? volumes_.on_demand().state_of(*name) : nullptr;
  return state != nullptr ? state->exported.get() : nullptr;
}

const std::string* Subsystems::name_of(const std::string& nqn) const {
  const auto found = volume_by_nqn_.find(nqn);
  if (found != volume_by_nqn_.end()) return &found->second->name;
  const std::optional<std::uint64_t> id = nvme::identity_in(nqn);
  const volume::PoolEntry* const entry = id ? volumes_.offers().with_id(*id) : nullptr;
  return entry != nullptr ? &entry->name : nullptr;
}

bool Subsystems::owns_nqn(const volume::PoolEntry& entry) const {
  const std::uint64_t id = entry.settings.id;
  return volumes_.offers().with_id(id) == &entry && !taken_ids_.contains(id);
}

// Until a volume is open its identity is unknown, so any NQN could be its default one.
const std::string* Subsystems::find_opening(const Host& host) const {
  const auto found = std::ranges::find_if(opening_, [&](const std::string& name) {
    const std::string& nqn = admission_.chosen_nqn(name);
    return (nqn.empty() || nqn == host.names.subsystem_nqn) && admission_.may_use(host, name);
  });
  return found == opening_.end() ? nullptr : &*found;
}

bool Subsystems::asks_for_key(const Host& host) const {
  if (!admission_.has_keys() || host.key) return false;
  if (host.wants_discovery()) return !admission_.is_listed_anywhere(host);
  if (const std::string* volume = name_of(host.names.subsystem_nqn)) {
    return !admission_.is_listed(host, *volume);
  }
  return find_opening(host) == nullptr;
}

Result<std::string> Subsystems::find(const Host& host) const {
  const std::string* const volume = name_of(host.names.subsystem_nqn);
  if (volume != nullptr && admission_.may_use(host, *volume)) return *volume;
  // This comes first, so that a volume that is closed to the host is answered like none at all.
  if (const std::string* name = find_opening(host)) {
    return fail(Errc::kRefused, "subsystem {} may be volume {}, which is not open yet",
                printable(host.names.subsystem_nqn), *name);
  }
  if (volume == nullptr) {
    return fail(
        Errc::kNotFound,
        "no volume has the NQN {}; `farblock list` shows each volume's, and without nqn= it "
        "changes when the volume is in RAM or its file is replaced or touched",
        printable(host.names.subsystem_nqn));
  }
  if (host.key) {
    return fail(Errc::kAccessDenied,
                "volume {} does not list that key; add it to the volume's readers or writers",
                *volume);
  }
  return fail(Errc::kAccessDenied,
              "volume {} does not list that host; add its NQN to hosts=", *volume);
}

std::vector<DiscoveryEntry> Subsystems::ways_for(const Host& host) const {
  std::vector<DiscoveryEntry> ways;
  for (const Port& port : ports_) {
    const std::optional<std::string> address = address_for_host(port, host.link);
    if (!address) continue;
    // A host that has come without TLS may not have it, and would fail if it were told to use it.
    const bool with_tls = host.uses_tls && port.transport == TransportType::kTcp;
    ways.push_back({std::string(nvme::kDiscoveryNqn), port.transport, port.id, *address,
                    port.address.port(),
                    with_tls ? DiscoveryEntry::Tls::kRequired : DiscoveryEntry::Tls::kNone});
    if (port.id != host.link.port_id) continue;
    // A host's first path is the one that writes, so that should be the one that it has chosen.
    std::rotate(ways.begin(), ways.end() - 1, ways.end());
  }
  return ways;
}

std::vector<DiscoveryEntry> Subsystems::discovery_entries(const Host& host) const {
  const std::vector<DiscoveryEntry> ways = ways_for(host);
  std::vector<DiscoveryEntry> entries;
  if (!ways.empty() && ways.front().port_id == host.link.port_id) entries.push_back(ways.front());
  for (const auto& [name, nqn] : nqn_by_name_) {
    if (!admission_.may_use(host, name)) continue;
    for (const DiscoveryEntry& way : ways) entries.emplace_back(way).subsystem_nqn = nqn;
  }
  return entries;
}

PoolDiscovery Subsystems::pool_discovery(const Host& host) const {
  PoolDiscovery pool;
  for (const auto& [name, offer] : volumes_.offers().all()) {
    if (offer->problem.empty() && admission_.may_use(host, *offer) && owns_nqn(*offer)) {
      pool.ids.push_back(offer->settings.id);
    }
  }
  if (!pool.ids.empty()) pool.ways = ways_for(host);
  return pool;
}

bool Subsystems::has_pool_changed_for(const Host& host) const {
  return std::ranges::any_of(volumes_.offers().changes(), [&](const exports::Offers::Change& each) {
    return (each.before && admission_.may_use(host, *each.before)) ||
           (each.after && admission_.may_use(host, *each.after));
  });
}

}  // namespace farblock::target::nvmf
