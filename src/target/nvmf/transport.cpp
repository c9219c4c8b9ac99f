#include "target/nvmf/transport.h"

#include "target/nvmf/rdma/transport.h"
#include "target/nvmf/tcp/transport.h"

namespace farblock::target::nvmf {

Result<std::unique_ptr<Transport>> open_transport(TransportType type, const TransportSetup& setup) {
  if (type == TransportType::kTcp) return tcp::open_transport(setup);
  return rdma::open_transport(setup);
}

}  // namespace farblock::target::nvmf
