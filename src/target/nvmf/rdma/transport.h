// NVMe over RDMA. The calls to rdma-core are in a plug-in, so the program starts without that.
#pragma once

#include "target/nvmf/transport.h"

namespace farblock::target::nvmf::rdma {

/// Loads the plug-in and opens the devices. Errors: kUnsupported or kNotFound, with the remedy.
Result<std::unique_ptr<Transport>> open_transport(const TransportSetup& setup);

}  // namespace farblock::target::nvmf::rdma
