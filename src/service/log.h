// A daemon's log. The only way to spdlog, which is slow to compile.
#pragma once

#include "farblock/result.h"

namespace farblock::service {

/// Writes the lines of `least` and above to standard error, each with its time and level.
LogCallback open_log(LogLevel least);

}  // namespace farblock::service
