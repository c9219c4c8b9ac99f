// Finding out whether a core is shared.
#include "os/pacer.h"

#include <sched.h>
#include <sys/resource.h>

#include <utility>

namespace farblock::os {
namespace {

constexpr Duration kYieldEvery = std::chrono::microseconds(10);
// A yield that lets another thread run takes at least this. In a virtual machine, so can one that
// does not.
constexpr Duration kSwitchTakes = std::chrono::nanoseconds(1500);
constexpr std::uint32_t kYieldsAfterSharing = 64;

}  // namespace

bool Pacer::look() {
  const TimePoint start = now();
  if (misses_ <= kSpinsPerLook) idle_since_ = last_yield_ = start;
  if (start - idle_since_ >= kPollFor) return true;
  if (shared_for_ == 0 && start - last_yield_ < kYieldEvery) return false;
  sched_yield();
  last_yield_ = now();
  if (shared_for_ > 0) --shared_for_;
  if (shared_for_ < kYieldsAfterSharing / 2 && last_yield_ - start >= kSwitchTakes &&
      was_switched_out()) {
    shared_for_ = kYieldsAfterSharing;
  }
  return false;
}

// Since this was last asked.
bool Pacer::was_switched_out() {
  rusage usage{};
  return getrusage(RUSAGE_THREAD, &usage) != 0 ||
         std::exchange(switches_, usage.ru_nivcsw) != usage.ru_nivcsw;
}

}  // namespace farblock::os
