// Ends a stopping process that hangs where no other deadline reaches, as on a log that nobody
// reads.
#pragma once

#include "os/clock.h"

namespace farblock::os {

/// The process exits with status 1 after `patience`. Takes SIGALRM, so it is for programs.
void set_exit_deadline(Duration patience);

/// The stop has made progress, and gets its whole patience anew. Nothing happens if no deadline
/// was set. Thread: any.
void renew_exit_deadline();

}  // namespace farblock::os
