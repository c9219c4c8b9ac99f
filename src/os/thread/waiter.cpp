#include "os/thread/waiter.h"

#include <sched.h>
#include <sys/resource.h>

#include <utility>

#include "os/process/cgroup.h"

namespace farblock::os {
namespace {

constexpr Duration kYieldEvery = std::chrono::microseconds(10);
// A yield that lets another thread run takes at least this. In a virtual machine, any yield can.
constexpr Duration kSwitchTakes = std::chrono::nanoseconds(1500);
constexpr std::uint32_t kYieldsAfterSharing = 64;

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
  now_ = last_yield_ = now();
  poll_until_ = now_ + policy_.begin_wait(what, now_);
  polling_ = poll_until_ != now_;
  spins_ = 0;
}

bool Waiter::check_window() {
  if (!polling_) {
    now_ = now();
    return false;
  }
  read_clock();
  polling_ = now_ < poll_until_;
  if (polling_ && !policy_.contention.is_contended(now_) &&
      (shared_for_ != 0 || now_ - last_yield_ >= kYieldEvery))
    yield_now();
  return polling_;
}

bool Waiter::yield() {
  now_ = now();
  if (policy_.contention.is_contended(now_)) return false;
  yield_now();
  return true;
}

void Waiter::yield_now() {
  sched_yield();
  const Duration took = read_clock();
  last_yield_ = now_;
  if (shared_for_ > 0) --shared_for_;
  if (shared_for_ < kYieldsAfterSharing / 2 && took >= kSwitchTakes && was_switched_out()) {
    shared_for_ = kYieldsAfterSharing;
  }
}

// Returns the time since the clock was last read, and reports a long pause.
Duration Waiter::read_clock() {
  const TimePoint before = std::exchange(now_, now());
  const Duration passed = now_ - before;
  // With no switch it was an interrupt or the hypervisor, and sleeping would not have helped.
  if (passed >= ContentionDetector::kMinPause && was_switched_out())
    policy_.contention.on_preempted(now_, passed);
  return passed;
}

// Whether the thread has been preempted since the last call.
bool Waiter::was_switched_out() {
  rusage usage{};
  return getrusage(RUSAGE_THREAD, &usage) != 0 ||
         std::exchange(switches_, usage.ru_nivcsw) != usage.ru_nivcsw;
}

}  // namespace farblock::os
