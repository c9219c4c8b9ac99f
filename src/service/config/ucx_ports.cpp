// Asks the provider which way it would serve an address.
#include "service/config/ucx_ports.h"

#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "farblock/fabric.h"
#include "os/error.h"

namespace farblock::service {

Result<> refuse_ucx_over_tcp(const std::string& address, bool in_file) {
  const auto parsed = fabric::Address::parse(address);
  if (!parsed || !fabric::capabilities_of(parsed->scheme).trusts_network) return {};
  const auto domain = fabric::Domain::open(address);
  if (!domain || !domain->exposes_memory()) return {};
  return fail(Errc::kInvalidArgument,
              "UCX would serve {} over TCP, where whoever reaches its ports can read this "
              "process's memory or crash it, key or no key; use tcp://, or the address of an RDMA "
              "device, or trust every user of this machine and its network with {}",
              address, in_file ? "insecure = true (--insecure)" : "--insecure");
}

}  // namespace farblock::service
