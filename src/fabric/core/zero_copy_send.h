// Lets a provider send a region's pages in place of a copy of them.
#pragma once

#include "fabric/core/internals.h"
#include "fabric/memory/domain.h"

namespace farblock::fabric {

/// From now on a write from `region` may take its bytes even after it has completed, until the
/// peer has them. That suits memory whose later content is as good an answer. It is done only for a
/// peer on this machine that runs as our user or as root.
/// Call it before any worker uses the region. Those workers' threads must block or ignore SIGPIPE.
inline void allow_zero_copy_send(const Region& region) {
  if (const auto& registration = detail::Internals::state(region)->registration) {
    registration->allows_zero_copy_send = true;
  }
}

}  // namespace farblock::fabric
