// What counts as a stall, and what is logged of it, under a made-up clock.
#include "queue_rig.h"

namespace farblock::exports::rig {
namespace {

class Stalls : public Rig {
 protected:
  Stalls() { serve(); }

  void pass_seconds(int seconds, bool worker_runs = true) {
    for (const TimePoint end = now + std::chrono::seconds(seconds); now < end;) {
      now += StallTimer::kTick;
      exported->watch->check(now,
                             [&](LogLevel, std::string_view line) { lines.emplace_back(line); });
      if (worker_runs) worker.settle();
    }
  }
  VolumeStatus status() {
    VolumeStatus described{.state = "serving"};
    exported->watch->describe(described, now);
    return described;
  }

  TimePoint now = TimePoint(std::chrono::hours(1));
  std::vector<std::string> lines;
};

TEST_F(Stalls, hung_storage_is_logged_once_however_many_requests_wait_and_so_is_its_recovery) {
  Queue& queue = open_queue(worker);
  storage->hangs = true;
  queue.start(Op::kWrite, kMiB);
  pass_seconds(4);
  for (int i = 0; i < 50; ++i) queue.start(Op::kRead, 0);
  EXPECT_EQ(status().state, "serving");

  pass_seconds(96);
  EXPECT_EQ(status().state, "stalled");
  EXPECT_EQ(status().in_flight, 51U);
  EXPECT_EQ(status().oldest_request, std::chrono::seconds(100) - StallTimer::kTick);

  storage->resume();
  pass_seconds(1);
  EXPECT_EQ(status().state, "serving");
  EXPECT_EQ(status().in_flight, 0U);
  EXPECT_EQ(lines,
            (std::vector<std::string>{
                "volume v is stalled: a write of 4096 bytes at offset 1048576 has waited 5 s "
                "for /srv/v.img; requests in flight: 51",
                "volume v has recovered after 100 s"}));
}

TEST_F(Stalls, waiting_for_a_limit_or_a_client_is_no_stall_unless_the_worker_is_blocked) {
  Queue& queue = open_queue(worker);
  queue.client_is_stopped = true;
  queue.start(Op::kWrite, 0);
  must(worker.limit_timer.start(*worker.loop));
  exported->limiter.set({.bytes_per_second = kBlock});
  queue.start(Op::kRead, 0);
  pass_seconds(60);
  EXPECT_EQ(status().in_flight, 2U);
  EXPECT_EQ(status().state, "serving");
  EXPECT_TRUE(lines.empty());

  pass_seconds(6, false);
  EXPECT_EQ(status().state, "stalled");
  EXPECT_NE(lines.at(0).find("worker 0 is blocked"), std::string::npos) << lines.at(0);
}

}  // namespace
}  // namespace farblock::exports::rig
