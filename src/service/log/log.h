// A daemon's log.
#pragma once

#include "farblock/result.h"

namespace farblock::service {

/// Writes the lines of `least` and above to standard error, each with its time and level. Floods
/// are summarised. A thread of its own does the writing, so a standard error that blocks holds up
/// nobody. Destroying the last copy calls flush_log().
LogCallback open_log(LogLevel least);

/// Writes what is pending, summaries too, waiting a second at most. Call it before _Exit().
void flush_log();

}  // namespace farblock::service
