// Says in the log why a command has failed, because a host shows its user only the status code.
#pragma once

#include "protocol/nvme/command.h"

namespace farblock::nvme {

/// For the statuses that a transport, or the decoding of an NVM command, gives.
constexpr const char* explain(Status status) {
  switch (static_cast<unsigned>(status) & ~unsigned{NVME_SC_DNR}) {
    case NVME_SC_TRAN_TPORT_ERROR: return "its data digest is wrong; check the network";
    case NVME_SC_SGL_INVALID_TYPE: return "its data pointer (SGL) has a type that cannot be used";
    case NVME_SC_SGL_INVALID_OFFSET: return "its data pointer (SGL) points outside its capsule";
    case NVME_SC_SGL_INVALID_DATA: return "its data pointer (SGL) has a wrong length";
    case NVME_SC_INVALID_OPCODE: return "the target does not implement its opcode";
    case NVME_SC_INVALID_NS: return "its namespace is not the volume's";
    case NVME_SC_LBA_RANGE: return "it is outside the volume";
    case NVME_SC_INVALID_FIELD: return "it has an invalid field";
    default: return "its data could not be moved";
  }
}

}  // namespace farblock::nvme
