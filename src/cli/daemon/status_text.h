// Prints a daemon's status for a person to read.
#pragma once

#include "service/json.h"

namespace farblock::cli {

/// Without `every_volume`, a pool's volumes that are sound and not in use are only counted.
void print_daemon(const service::Json& daemon, bool every_volume);

}  // namespace farblock::cli
