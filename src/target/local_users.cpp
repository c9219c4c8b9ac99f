#include "target/local_users.h"

#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "os/error.h"

namespace farblock::target {
namespace {

std::optional<os::IpAddress> tcp_end_of(const std::string& address) {
  const auto parsed = fabric::Address::parse(address);
  if (!parsed || !fabric::capabilities_of(parsed->scheme).uses_tcp_socket) return std::nullopt;
  const auto ip = os::parse_ip(parsed->host, parsed->port);
  return ip ? std::optional(*ip) : std::nullopt;
}

}  // namespace

std::optional<os::IpAddress> loopback_port(const std::string& address) {
  const auto ip = tcp_end_of(address);
  return ip && ip->is_loopback() ? ip : std::nullopt;
}

Result<> check_local_user(const os::IpAddress& listener, const std::string& peer_address) {
  const auto peer = tcp_end_of("tcp://" + peer_address);
  const auto user = peer ? os::tcp_peer_user(listener, *peer) : std::nullopt;
  if (os::is_own_user_or_root(user)) return {};
  return fail(Errc::kAccessDenied,
              "a target with no key admits only its own user and root, and {}; give both sides a "
              "key (`farblock keygen`), or let everyone in with the target's --insecure",
              user ? fmt::format("this is user {}", *user) : "cannot tell which user this is");
}

}  // namespace farblock::target
