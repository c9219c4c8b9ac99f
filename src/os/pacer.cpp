// Finding out whether a core is shared.
#include "os/pacer.h"

#include <sched.h>

namespace farblock::os {
namespace {

constexpr Duration kYieldEvery = std::chrono::microseconds(10);
// A yield that finds nobody else is one system call; one that does is two context switches.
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
  if (last_yield_ - start >= kSwitchTakes) {
    shared_for_ = kYieldsAfterSharing;
  } else if (shared_for_ > 0) {
    --shared_for_;
  }
  return false;
}

}  // namespace farblock::os
