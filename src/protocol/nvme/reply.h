// The answer to an admin or fabrics command.
#pragma once

#include <vector>

#include "protocol/nvme/command.h"

namespace farblock::nvme {

struct Reply {
  Status status = Status::kSuccess;
  std::uint64_t result = 0;
  /// For the host. Empty, or exactly as long as the command's SGL says.
  std::vector<std::byte> data;
};

}  // namespace farblock::nvme
