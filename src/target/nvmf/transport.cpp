#include "target/nvmf/transport.h"

#include "os/error.h"

namespace farblock::target::nvmf {

Result<std::unique_ptr<Transport>> open_transport(TransportType type,
                                                  const TransportSetup& /*setup*/) {
  return fail(Errc::kUnsupported, "this build has no {}", scheme_of(type));
}

}  // namespace farblock::target::nvmf
