// Ends a process that hangs while it stops, for example on a log that nobody reads.
#pragma once

#include "os/clock.h"

namespace farblock::os {

/// The process exits with status 1 after `timeout`. Uses SIGALRM, so only programs call it.
void set_exit_deadline(Duration timeout);

/// Restarts the timeout, if one is set, because the stop has made progress. Thread: any.
void renew_exit_deadline();

}  // namespace farblock::os
