#include "service/config/exposure.h"

#include <set>

#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "farblock/fabric.h"
#include "os/error.h"
#include "os/socket/socket.h"
#include "target/nvmf/address.h"

namespace farblock::service {
namespace {

using NvmeAddress = target::nvmf::Address;

Result<bool> is_exposed_to_nvme_hosts(const std::string& address) {
  const auto parsed = NvmeAddress::parse(address);
  FARBLOCK_TRY(parsed);
  // For rdma_cm, a loopback address stands for every device.
  if (parsed->transport == target::nvmf::TransportType::kRdma) return true;
  const auto local = os::is_loopback_only(parsed->host);
  FARBLOCK_TRY(local);
  return !*local;
}

void log_nvme_protection(target::nvmf::TransportType transport, bool has_key,
                         const LogCallback& sink) {
  if (transport == target::nvmf::TransportType::kRdma) {
    log(sink, LogLevel::kInfo, "nvme+rdma {} does not encrypt",
        has_key ? "authenticates with DH-HMAC-CHAP but" : "has no key to authenticate with, and");
  } else if (has_key) {
    log(sink, LogLevel::kInfo,
        "nvme+tcp authenticates with TLS 1.3, which encrypts, or with DH-HMAC-CHAP, which does "
        "not");
  }
}

Result<bool> is_exposed(const std::string& address) {
  if (NvmeAddress::is_meant(address)) return is_exposed_to_nvme_hosts(address);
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
    if (const auto nvme = NvmeAddress::parse(text)) {
      if (seen.insert(scheme_of(nvme->transport)).second) {
        log_nvme_protection(nvme->transport, has_key, sink);
      }
      continue;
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
