// The command Identify.
#pragma once

#include "protocol/nvme/reply.h"
#include "target/nvmf/admin/description.h"

namespace farblock::target::nvmf {

nvme::Reply answer_identify(const nvme::Command& command, const ControllerInfo& info,
                            const NamespaceState& state);

/// Whether a successful answer to this Identify command tells which volume the namespace is.
bool identifies_namespace(const nvme::Command& command);

}  // namespace farblock::target::nvmf
