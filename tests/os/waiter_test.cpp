// Waiting on the real clock and scheduler.
#include "os/thread/waiter.h"

#include "os/thread/thread.h"
#include "support/testing.h"

namespace farblock::os {
namespace {

using namespace std::chrono_literals;

TEST(Waiter, a_wait_that_finds_nothing_sleeps_and_ends_at_its_timeout) {
  Waiter waiter;
  int sleeps = 0;
  const TimePoint start = now();
  const auto sleep = [&](Duration left) {
    ++sleeps;
    EXPECT_LE(left, 300ms);
    std::this_thread::sleep_for(left);
  };
  EXPECT_FALSE(waiter.wait(
      Awaited::kAnswer, 300ms, [] { return false; }, sleep));
  EXPECT_GE(now() - start, 300ms);
  EXPECT_EQ(sleeps, 1);
}

TEST(Waiter, what_comes_during_the_last_sleep_is_found) {
  bool came = false;
  const auto sleep = [&](Duration left) {
    std::this_thread::sleep_for(left);
    came = true;
  };
  EXPECT_TRUE(Waiter().wait(
      Awaited::kRequest, 300ms, [&] { return came; }, sleep));
}

TEST(Waiter, it_stops_yielding_to_a_task_that_never_sleeps) {
  const unsigned cpu = usable_cpus().back();
  const std::jthread busy([cpu](const std::stop_token& stop) {
    test::must(pin_this_thread(cpu));
    while (!stop.stop_requested()) relax_cpu();
  });
  bool refused = false;
  std::jthread([&] {
    test::must(pin_this_thread(cpu));
    Waiter waiter;
    for (const TimePoint end = now() + 30s; !refused && now() < end;) refused = !waiter.yield();
  }).join();
  EXPECT_TRUE(refused);
}

}  // namespace
}  // namespace farblock::os
