#include "service/config/exposure.h"

#include <set>

#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "farblock/fabric.h"
#include "os/error.h"
#include "os/socket/socket.h"

namespace farblock::service {
namespace {

Result<bool> is_exposed(const std::string& address) {
  const auto parsed = fabric::Address::parse(address);
  FARBLOCK_TRY(parsed);
  const fabric::Capabilities provider = fabric::capabilities_of(parsed->scheme);
  if (parsed->host.empty()) return !provider.uses_socket_path;
  if (provider.loopback_is_wildcard) return true;
  const auto local = os::is_loopback_only(parsed->host);
  FARBLOCK_TRY(local);
  return !*local;
}

// If UCX cannot be used at all, listening reports that later.
Result<> refuse_ucx_over_tcp(const std::string& address, const char* insecure) {
  const auto parsed = fabric::Address::parse(address);
  if (!parsed || !fabric::capabilities_of(parsed->scheme).trusts_network) return {};
  const auto domain = fabric::Domain::open(address);
  if (!domain || !domain->exposes_memory()) return {};
  return fail(Errc::kInvalidArgument,
              "UCX would serve {} over TCP, where whoever reaches its ports can read this "
              "process's memory or crash it, key or no key; use tcp://, or the address of an RDMA "
              "device, or trust every user of this machine and its network with {}",
              address, insecure);
}

}  // namespace

Result<> check_exposure(const std::string& address, bool has_key, bool in_file) {
  const char* const insecure = in_file ? "insecure = true (--insecure)" : "--insecure";
  FARBLOCK_TRY(refuse_ucx_over_tcp(address, insecure));
  if (has_key) return {};
  const auto exposed = is_exposed(address);
  FARBLOCK_TRY(exposed);
  if (!*exposed) return {};
  return fail(Errc::kInvalidArgument,
              "other machines can reach {}, and there is no key; make one with `farblock keygen "
              "PATH` and add {}, or let everyone in with {}",
              address, in_file ? "key-file = \"PATH\"" : "--key-file PATH", insecure);
}

void log_protection(const std::vector<std::string>& addresses, bool has_key,
                    const LogCallback& sink) {
  std::set<std::string> seen;
  for (const std::string& text : addresses) {
    if (!has_key && is_exposed(text).value_or(false)) {
      log(sink, LogLevel::kWarning, "there is no key: whoever can reach {} gets in", text);
    }
    const std::string scheme = fabric::Address::parse(text).value_or(fabric::Address{}).scheme;
    if (!seen.insert(scheme).second) continue;
    const fabric::Capabilities provider = fabric::capabilities_of(scheme);
    if (provider.encrypts && has_key) {
      log(sink, LogLevel::kInfo, "{} is authenticated, and encrypted with TLS 1.3", scheme);
    } else if (provider.uses_device) {
      log(sink, LogLevel::kInfo, "{} {} does not encrypt{}", scheme,
          has_key ? "authenticates but" : "has no key to authenticate with, and",
          provider.trusts_network ? ", and it trusts its network" : "");
    }
  }
}

}  // namespace farblock::service
