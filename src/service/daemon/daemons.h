// Runs the two daemons, from their settings to the end of the process.
#pragma once

#include "service/config/process_settings.h"

namespace farblock::service {

// Each prints `ready ADDRESS...` on standard output, serves until SIGINT or SIGTERM, and returns
// once it has stopped. If stopping fails or takes over 4 s, it logs why and exits with status 1.
// Thread: the process's only one.
// Errors: kInvalidArgument if the settings are invalid. Nothing has then been created or changed.

Result<> run_target(const Invocation& invocation);
Result<> run_bridge(const Invocation& invocation);

}  // namespace farblock::service
