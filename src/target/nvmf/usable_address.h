// The address of an NVMe listener that an operator is told.
#pragma once

#include "target/nvmf/control.h"

namespace farblock::target::nvmf {

/// The port's own address. For a wildcard, it is one of this machine's: for RDMA, one that has a
/// device if that can be found out.
Address usable_address(const Port& port);

}  // namespace farblock::target::nvmf
