// A daemon's log.
#pragma once

#include "farblock/result.h"

namespace farblock::service {

/// Returns a log that writes lines of `min_level` and above to standard error, with their time and
/// level. It summarises floods. A separate thread writes, so a blocked standard error blocks no
/// caller. Destroying the last copy calls flush_log(). Thread: any.
LogCallback open_log(LogLevel min_level);

/// Writes the pending lines and summaries, and waits a second at most. Call it before _Exit().
void flush_log();

}  // namespace farblock::service
