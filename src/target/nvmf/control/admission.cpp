#include "target/nvmf/control/admission.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::target::nvmf {

using exports::Right;

exports::Peer Host::peer() const {
  return {link.peer.to_string(), scheme_of(link.transport), key_name()};
}

std::string path_of(const ConnectionInfo& link) {
  return fmt::format("{}://{} from {}", scheme_of(link.transport), link.local.to_string(),
                     link.peer.host());
}

void Admission::set_access(const AccessConfig& access) {
  access_ = access;
  acl_ = access.acl();
}

Result<> Admission::check(const Host& host, const Port& port) const {
  if (host.key && !access_.admits(host.key->key, host.key->name)) {
    return fail(Errc::kAccessDenied, "its key is no longer valid");
  }
  if (has_keys() || access_.insecure) return {};
  if (port.transport != TransportType::kTcp || !port.address.is_loopback()) {
    return fail(Errc::kAccessDenied,
                "a target with no key admits hosts only over TCP on loopback; give it a key "
                "(`farblock keygen`), or let everyone in with --insecure");
  }
  if (host.link.other_user.empty()) return {};
  return fail(Error{Errc::kAccessDenied, host.link.other_user});
}

const NvmeAccess& Admission::options_of(const std::string& volume) const {
  static const NvmeAccess kNoOptions;
  const auto found = access_.nvme.find(volume);
  return found == access_.nvme.end() ? kNoOptions : found->second;
}

const std::string& Admission::chosen_nqn(const std::string& volume) const {
  return options_of(volume).nqn;
}

bool Admission::is_among(const Host& host, const std::vector<std::string>& hosts) const {
  return (!has_keys() || access_.insecure) && std::ranges::count(hosts, host.names.host_nqn) != 0;
}

bool Admission::is_listed(const Host& host, const std::string& volume) const {
  const exports::Offer offer = offers_.find(volume);
  return is_among(host, offer ? offer->settings.hosts : options_of(volume).hosts);
}

bool Admission::is_listed_anywhere(const Host& host) const {
  if ((!has_keys() || access_.insecure) && offers_.lists_host(host.names.host_nqn)) return true;
  return std::ranges::any_of(access_.nvme,
                             [&](const auto& entry) { return is_among(host, entry.second.hosts); });
}

Right Admission::right_of(const Host& host, const std::vector<std::string>& hosts,
                          Right of_key) const {
  if (is_among(host, hosts)) return Right::kWrite;
  if (!has_keys()) return hosts.empty() ? Right::kWrite : Right::kNone;
  return host.key ? of_key : Right::kNone;
}

Right Admission::right_of(const Host& host, const volume::PoolEntry& entry) const {
  return right_of(host, entry.settings.hosts,
                  exports::right_in_pool(acl_, host.key_name(), entry.settings));
}

Right Admission::right_of(const Host& host, const std::string& volume) const {
  if (const exports::Offer offer = offers_.find(volume)) return right_of(host, *offer);
  return right_of(host, options_of(volume).hosts, acl_.right_of(host.key_name(), volume));
}

bool Admission::may_use(const Host& host, const std::string& volume) const {
  return right_of(host, volume) != Right::kNone;
}

bool Admission::may_use(const Host& host, const volume::PoolEntry& entry) const {
  return right_of(host, entry) != Right::kNone;
}

bool Admission::may_write(const Host& host, const std::string& volume) const {
  return right_of(host, volume) == Right::kWrite;
}

}  // namespace farblock::target::nvmf
