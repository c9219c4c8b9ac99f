#include "target/nvmf/address.h"

#include "fabric/setup/address.h"
#include "os/error.h"
#include "os/text/lists.h"

namespace farblock::target::nvmf {

const char* scheme_of(TransportType transport) {
  return transport == TransportType::kTcp ? "nvme+tcp" : "nvme+rdma";
}

bool Address::is_meant(std::string_view text) { return lower_case(text.substr(0, 4)) == "nvme"; }

Result<Address> Address::parse(std::string_view text) {
  const auto bad = [text](std::string_view why) {
    return fail(Errc::kInvalidArgument,
                "address '{}' {}; write nvme+tcp://HOST[:PORT] or nvme+rdma://HOST[:PORT]",
                printable(text), why);
  };
  for (const TransportType transport : {TransportType::kTcp, TransportType::kRdma}) {
    const std::string prefix = fmt::format("{}://", scheme_of(transport));
    if (lower_case(text.substr(0, prefix.size())) != prefix) continue;
    const auto parts = fabric::parse_host_and_port(text.substr(prefix.size()), kDefaultPort);
    if (!parts) return bad(parts.error().message);
    return Address{transport, parts->host, parts->port};
  }
  return bad("does not start with a known transport");
}

std::string Address::to_string() const {
  return fabric::Address{scheme_of(transport), host, port}.to_string();
}

}  // namespace farblock::target::nvmf
