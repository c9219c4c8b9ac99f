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

bool Admission::is_listed(const Host& host, const std::string& volume) const {
  return (!has_keys() || access_.insecure) &&
         std::ranges::count(options_of(volume).hosts, host.names.host_nqn) != 0;
}

bool Admission::is_listed_anywhere(const Host& host) const {
  return std::ranges::any_of(access_.nvme,
                             [&](const auto& entry) { return is_listed(host, entry.first); });
}

Right Admission::right_unless_listed(const Host& host, const std::string& volume) const {
  if (!has_keys()) return options_of(volume).hosts.empty() ? Right::kWrite : Right::kNone;
  return host.key ? acl_.right_of(host.key->name, volume) : Right::kNone;
}

bool Admission::may_use(const Host& host, const std::string& volume) const {
  return right_unless_listed(host, volume) != Right::kNone || is_listed(host, volume);
}

bool Admission::may_write(const Host& host, const std::string& volume) const {
  return right_unless_listed(host, volume) == Right::kWrite || is_listed(host, volume);
}

}  // namespace farblock::target::nvmf
