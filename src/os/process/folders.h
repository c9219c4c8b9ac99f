// Where farblock keeps its sockets and its state, by systemd's and XDG's variables.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "farblock/result.h"

namespace farblock::os {

/// The first folder in a variable of systemd's, such as STATE_DIRECTORY, unless that is empty.
std::optional<std::string> systemd_folder(const char* name);

/// $RUNTIME_DIRECTORY, $XDG_RUNTIME_DIR/farblock or /tmp/farblock-UID; made if it is missing.
Result<std::string> runtime_folder();
/// Every folder that runtime_folder() may have chosen for a daemon, however that was started.
std::vector<std::string> runtime_folders();

/// The socket `name` in the runtime folder. An empty name stands for DOCA's, doca_storage_comch.
/// Errors: kInvalidArgument if `name` is a path.
Result<std::string> channel_socket(const std::string& name);

/// $STATE_DIRECTORY, $XDG_STATE_HOME/farblock or ~/.local/state/farblock; made if it is missing.
Result<std::string> state_folder();
/// /var/tmp/farblock-UID, for use when state_folder() fails; made if it is missing.
Result<std::string> fallback_state_folder();

/// Lists a folder's entries. One that cannot be read has none.
std::vector<std::filesystem::path> paths_in(const std::string& folder);

}  // namespace farblock::os
