// The NVMe/TCP transport.
#pragma once

#include "target/nvmf/transport.h"

namespace farblock::target::nvmf::tcp {

std::unique_ptr<Transport> open_transport(const TransportSetup& setup);

}  // namespace farblock::target::nvmf::tcp
