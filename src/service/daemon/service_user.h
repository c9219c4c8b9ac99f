// Checking the packaged service's settings with the rights that the service has.
#pragma once

#include <string>

#include "farblock/result.h"

namespace farblock::service {

/// Root can read a key or a volume that the service cannot. So if root checks a file in
/// /etc/farblock, this makes the process the service's user, for good.
/// Thread: the process's only one.
/// Gives that user's name, or nothing if the process stays who it was.
Result<std::string> become_service_user_for(const std::string& config_file);

}  // namespace farblock::service
