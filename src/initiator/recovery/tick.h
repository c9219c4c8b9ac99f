// When a session next gives its queues the time.
#pragma once

#include "os/clock.h"

namespace farblock::initiator {

/// The next multiple of `period`, so that one wake-up serves all sessions that have this period.
constexpr TimePoint next_tick(TimePoint now, Duration period) {
  return now + (period - now.time_since_epoch() % period);
}

}  // namespace farblock::initiator
