// Lets --check run with the permissions that the packaged service has.
#pragma once

#include <string>

#include "farblock/result.h"

namespace farblock::service {

/// Root can read a key or a volume that the service cannot. So if root checks a file in
/// /etc/farblock, this permanently switches the process to the service's user. It returns that
/// user's name, or "" if the user is unchanged. Thread: the process's only one.
Result<std::string> become_service_user_for(const std::string& config_file);

}  // namespace farblock::service
