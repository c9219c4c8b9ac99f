#include "target/nvmf/transport.h"

#include "os/error.h"
#include "target/nvmf/tcp/transport.h"

namespace farblock::target::nvmf {

Result<std::unique_ptr<Transport>> open_transport(TransportType type, const TransportSetup& setup) {
  if (type == TransportType::kTcp) return tcp::open_transport(setup);
  return fail(Errc::kUnsupported, "this build has no {}", scheme_of(type));
}

}  // namespace farblock::target::nvmf
