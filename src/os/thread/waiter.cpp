// Finding out who else wants the core.
#include "os/thread/waiter.h"

#include <sched.h>
#include <sys/resource.h>

#include <utility>

#include "os/process/cgroup.h"

namespace farblock::os {
namespace {

constexpr Duration kYieldEvery = std::chrono::microseconds(10);
// A yield that lets another thread run takes at least this. In a virtual machine, so can one that
// does not.
constexpr Duration kSwitchTakes = std::chrono::nanoseconds(1500);
constexpr std::uint32_t kYieldsAfterSharing = 64;
// Longer than a peer takes to answer a batch, and shorter than the scheduler's time slice.
constexpr Duration kPreemptionTakes = std::chrono::microseconds(500);

bool is_under_quota() {
  static const bool limited = is_under_cpu_quota();
  return limited;
}

}  // namespace

Waiter::Waiter() : policy_(is_under_quota()) {}

Waiter& Waiter::of_this_thread() {
  thread_local Waiter waiter;
  return waiter;
}

void Waiter::begin(Awaited what) {
  looked_ = last_yield_ = now();
  poll_until_ = looked_ + policy_.begin_wait(what, looked_);
  polling_ = poll_until_ != looked_;
  spins_ = 0;
}

bool Waiter::look() {
  if (!polling_) {
    looked_ = now();
    return false;
  }
  read_clock();
  polling_ = looked_ < poll_until_;
  if (polling_ && !policy_.is_contended(looked_) &&
      (shared_for_ != 0 || looked_ - last_yield_ >= kYieldEvery))
    yield_now();
  return polling_;
}

bool Waiter::yield() {
  looked_ = now();
  if (policy_.is_contended(looked_)) return false;
  yield_now();
  return true;
}

void Waiter::yield_now() {
  sched_yield();
  const Duration took = read_clock();
  last_yield_ = looked_;
  if (shared_for_ > 0) --shared_for_;
  if (shared_for_ < kYieldsAfterSharing / 2 && took >= kSwitchTakes && was_switched_out()) {
    shared_for_ = kYieldsAfterSharing;
  }
}

// While it polls; the time since it last did.
Duration Waiter::read_clock() {
  const TimePoint before = std::exchange(looked_, now());
  const Duration passed = looked_ - before;
  // With no switch it was an interrupt or the hypervisor, and sleeping would not have helped.
  if (passed >= kPreemptionTakes && was_switched_out()) policy_.on_preempted(looked_, passed);
  return passed;
}

// Since this was last asked.
bool Waiter::was_switched_out() {
  rusage usage{};
  return getrusage(RUSAGE_THREAD, &usage) != 0 ||
         std::exchange(switches_, usage.ru_nivcsw) != usage.ru_nivcsw;
}

}  // namespace farblock::os
