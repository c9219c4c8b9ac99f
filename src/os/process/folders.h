// Where farblock keeps its sockets and its state, by systemd's and XDG's variables.
#pragma once

#include <string>

#include "farblock/result.h"

namespace farblock::os {

/// $RUNTIME_DIRECTORY, $XDG_RUNTIME_DIR/farblock or /tmp/farblock-UID; made if it is missing.
Result<std::string> runtime_folder();

/// The socket `name` in the runtime folder. An empty name stands for DOCA's, doca_storage_comch.
/// Errors: kInvalidArgument if `name` is a path.
Result<std::string> channel_socket(const std::string& name);

/// $STATE_DIRECTORY, $XDG_STATE_HOME/farblock or ~/.local/state/farblock; made if it is missing.
Result<std::string> state_folder();
/// /var/tmp/farblock-UID, for use when state_folder() fails; made if it is missing.
Result<std::string> fallback_state_folder();

}  // namespace farblock::os
