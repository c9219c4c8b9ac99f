// Lets a provider send a region's pages without copying them.
#pragma once

#include "fabric/core/internals.h"
#include "fabric/memory/domain.h"

namespace farblock::fabric {

/// From now on a write from `region` may read its bytes even after it has completed, until the peer
/// has them. Use it only where newer content is also a correct result. It applies only to a peer on
/// this machine that runs as our user or as root. Call it before any worker uses the region. Those
/// workers' threads must block or ignore SIGPIPE.
inline void allow_zero_copy_send(const Region& region) {
  if (const auto& registration = detail::Internals::state(region)->registration) {
    registration->allows_zero_copy_send = true;
  }
}

}  // namespace farblock::fabric
