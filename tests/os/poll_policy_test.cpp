// When a thread polls and when it sleeps, under loads that are played on a simulated clock.
#include "os/thread/poll_policy.h"

#include <random>

#include "support/testing.h"

namespace farblock::os {
namespace {

using namespace std::chrono_literals;

// A thread that follows the policy, and what that has cost it.
struct Thread {
  explicit Thread(bool under_quota = false) : policy(under_quota) {}

  /// Waits for something that comes after `length`; whether it was still polling then.
  bool wait(Awaited what, Duration length) {
    const Duration window = policy.begin_wait(what, now);
    const bool awake = length < window;
    polled += std::min(length, window);
    sleeps += awake ? 0 : 1;
    now += awake ? length : length + wake_up_takes;
    policy.end_wait(now);
    return awake;
  }

  /// Waits so `count` times, working for `work` in between, and counts only those.
  void repeat(int count, Awaited what, Duration length, Duration work = 2us) {
    start_counting();
    for (int i = 0; i < count; ++i) {
      wait(what, length);
      policy.count_requests(batch);
      now += work;
    }
  }

  void start_counting() {
    polled = {};
    sleeps = 0;
    since = now;
  }

  [[nodiscard]] double polled_share() const { return in_seconds(polled) / in_seconds(now - since); }

  /// Has the core count as contended for the longest time.
  void contend() {
    for (int i = 0; i < 8; ++i) {
      while (policy.contention.is_contended(now)) now += 1ms;
      now += 3ms;
      policy.contention.on_preempted(now, 3ms);
    }
  }

  PollPolicy policy;
  TimePoint now = TimePoint(1h);
  Duration wake_up_takes = 10us;
  std::size_t batch = 1;  ///< The requests that repeat() serves after each wait.
  TimePoint since = now;
  Duration polled{};
  int sleeps = 0;
};

TEST(PollPolicy, work_in_quick_succession_is_met_awake) {
  for (const Awaited what : {Awaited::kRequest, Awaited::kAnswer}) {
    Thread thread;
    thread.repeat(10'000, what, 15us);
    EXPECT_LE(thread.sleeps, 10);
  }
}

// Three processes on two cores take about this long for a request at depth 1.
TEST(PollPolicy, a_client_that_shares_a_core_with_its_bridge_is_met_awake) {
  Thread thread;
  thread.repeat(10'000, Awaited::kRequest, 35us);
  EXPECT_LE(thread.sleeps, 50);
}

TEST(PollPolicy, a_light_load_is_never_polled_for) {
  for (const Duration gap : {Duration(200us), Duration(1ms), Duration(10ms)}) {
    Thread thread;
    thread.repeat(10'000, Awaited::kRequest, gap);
    EXPECT_EQ(thread.polled, 0us);
  }
}

TEST(PollPolicy, a_load_that_is_too_light_to_poll_for_costs_only_rare_trials) {
  for (Duration gap = 70us; gap < 200us; gap += 10us) {
    Thread thread;
    thread.repeat(10'000, Awaited::kRequest, gap);
    EXPECT_LT(thread.polled_share(), 0.07) << gap.count();
  }
}

TEST(PollPolicy, a_heavy_load_is_met_awake_though_it_comes_in_batches) {
  for (const Awaited what : {Awaited::kRequest, Awaited::kAnswer}) {
    Thread thread;
    thread.batch = 32;
    thread.repeat(1000, what, 150us, /*work=*/80us);
    EXPECT_LE(thread.sleeps, 2);
  }
}

TEST(PollPolicy, batches_earn_no_polling_if_they_are_far_apart_or_under_a_quota) {
  Thread thread;
  Thread limited(/*under_quota=*/true);
  thread.batch = limited.batch = 32;
  thread.repeat(1000, Awaited::kRequest, 1ms);
  EXPECT_EQ(thread.polled, 0us);
  limited.repeat(10'000, Awaited::kRequest, 100us);
  EXPECT_LT(limited.polled_share(), 0.02);
}

TEST(PollPolicy, in_a_light_load_of_bursts_it_polls_within_each_and_hardly_after_it) {
  Thread thread;
  for (int burst = 0; burst < 1000; ++burst) {
    for (int i = 0; i < 7; ++i) thread.wait(Awaited::kRequest, 10us);
    thread.wait(Awaited::kRequest, 1500us);
  }
  EXPECT_LT(thread.polled_share(), 0.07);
  EXPECT_LT(thread.sleeps, 1020);
  thread.repeat(1000, Awaited::kRequest, 40us);
  EXPECT_LE(thread.sleeps, 1);
}

TEST(PollPolicy, requests_at_random_times_are_hardly_polled_for) {
  for (const double rate : {1000.0, 5000.0}) {
    Thread thread;
    std::mt19937 random(1);
    std::exponential_distribution gap_ns(rate / 1e9);
    for (int i = 0; i < 100'000; ++i) {
      thread.wait(Awaited::kRequest, Duration(std::llround(gap_ns(random))));
    }
    EXPECT_LT(thread.polled_share(), 0.01) << rate;
  }
}

TEST(PollPolicy, polling_stops_within_a_few_waits_when_the_load_falls_and_returns_as_soon) {
  Thread thread;
  thread.repeat(10'000, Awaited::kRequest, 5us);
  thread.repeat(1000, Awaited::kRequest, 1ms);
  EXPECT_LE(thread.polled, 4 * PollPolicy::kMaxWindow);
  thread.repeat(1000, Awaited::kRequest, 5us);
  EXPECT_LE(thread.sleeps, 20);
}

TEST(PollPolicy, one_long_wait_among_short_ones_costs_one_sleep_and_one_window) {
  Thread thread;
  thread.repeat(1000, Awaited::kRequest, 5us);
  thread.repeat(1, Awaited::kRequest, 1s);
  EXPECT_EQ(thread.polled, PollPolicy::kMaxWindow);
  thread.repeat(1000, Awaited::kRequest, 5us);
  EXPECT_EQ(thread.sleeps, 0);
}

TEST(PollPolicy, a_machine_that_is_slow_to_wake_still_finds_out_that_polling_pays) {
  Thread thread;
  thread.wake_up_takes = 100us;
  thread.repeat(1000, Awaited::kRequest, 10us);
  thread.repeat(1000, Awaited::kRequest, 10us);
  EXPECT_EQ(thread.sleeps, 0);
}

TEST(PollPolicy, an_answer_that_holds_up_the_next_is_polled_for_longer_than_a_request) {
  Thread thread;
  thread.repeat(1000, Awaited::kAnswer, 70us);
  EXPECT_LE(thread.sleeps, 10);
  thread.repeat(1000, Awaited::kRequest, 70us);
  EXPECT_GE(thread.sleeps, 950);
}

TEST(PollPolicy, under_a_light_load_an_answer_is_polled_for_only_if_that_is_cheaper_than_a_sleep) {
  Thread thread;
  thread.wake_up_takes = 1us;
  thread.repeat(1000, Awaited::kAnswer, 20us, /*work=*/1ms);
  EXPECT_EQ(thread.polled, 0us);
  thread.repeat(1000, Awaited::kAnswer, 2us, /*work=*/1ms);
  EXPECT_LT(thread.sleeps, 150);
}

TEST(PollPolicy, a_slow_disk_is_slept_for_while_its_quick_client_is_polled_for) {
  Thread thread;
  int requests_met_awake = 0;
  for (int i = 0; i < 1000; ++i) {
    requests_met_awake += thread.wait(Awaited::kRequest, 8us) ? 1 : 0;
    EXPECT_EQ(thread.policy.begin_wait(Awaited::kAnswer, thread.now), 0us);
    thread.policy.end_wait(thread.now += 500us);
  }
  EXPECT_GE(requests_met_awake, 995);
}

TEST(PollPolicy, waits_that_time_out_count_against_polling_however_short_they_are) {
  Thread thread;
  thread.repeat(1000, Awaited::kRequest, 5us);
  for (int i = 0; i < 4; ++i) {
    thread.policy.begin_wait(Awaited::kRequest, thread.now += 5us);
    thread.policy.abandon_wait();
  }
  EXPECT_EQ(thread.policy.begin_wait(Awaited::kRequest, thread.now), 0us);
}

TEST(PollPolicy, under_a_quota_it_polls_only_where_that_saves_processor_time) {
  for (const Awaited what : {Awaited::kRequest, Awaited::kAnswer}) {
    Thread free;
    Thread limited(/*under_quota=*/true);
    for (Thread* thread : {&free, &limited}) thread->repeat(10'000, what, 28us);
    EXPECT_GT(free.polled_share(), 0.8);
    EXPECT_LT(limited.polled_share(), 0.1);
    limited.repeat(10'000, what, 3us);
    EXPECT_LT(limited.sleeps, 300);
  }
}

TEST(PollPolicy, beside_a_task_that_never_sleeps_hardly_any_time_is_lost_to_it) {
  constexpr Duration kTimeSlice = 3ms;
  Thread thread;
  Duration lost{};
  while (thread.now - thread.since < 20s) {
    if (thread.policy.contention.is_contended(thread.now)) {
      thread.now += 100us;
      continue;
    }
    lost += kTimeSlice;  // It yields.
    thread.policy.contention.on_preempted(thread.now += kTimeSlice, kTimeSlice);
  }
  EXPECT_LT(lost, 100ms);
  EXPECT_FALSE(thread.policy.contention.is_contended(thread.now + 1s));
}

TEST(PollPolicy, a_task_that_runs_now_and_then_leaves_the_core_contended_only_for_a_moment) {
  Thread thread;
  thread.contend();
  thread.now += 1s;
  for (int i = 0; i < 10; ++i) {
    thread.policy.contention.on_preempted(thread.now += 100ms, 3ms);
    EXPECT_TRUE(thread.policy.contention.is_contended(thread.now));
    EXPECT_FALSE(thread.policy.contention.is_contended(thread.now + 2ms));
  }
}

TEST(PollPolicy, a_client_that_sometimes_keeps_the_core_does_not_make_it_contended) {
  Thread thread;
  for (int i = 0; i < 1000; ++i) {
    thread.policy.contention.on_preempted(thread.now += 6ms, 1ms);
    EXPECT_FALSE(thread.policy.contention.is_contended(thread.now));
  }
}

TEST(PollPolicy, short_time_slices_in_a_row_make_the_core_contended) {
  Thread thread;
  for (int i = 0; i < 3; ++i) thread.policy.contention.on_preempted(thread.now += 760us, 750us);
  EXPECT_TRUE(thread.policy.contention.is_contended(thread.now));
}

TEST(PollPolicy, threads_that_report_the_same_pause_do_not_prolong_the_contention) {
  ContentionDetector shared;
  const TimePoint now(1h);
  for (int i = 0; i < 16; ++i) shared.on_preempted(now + i * 10us, 3ms);
  EXPECT_TRUE(shared.is_contended(now + 1ms));
  EXPECT_FALSE(shared.is_contended(now + 3ms));
  for (int i = 0; i < 16; ++i) shared.on_preempted(now + 1s + i * 10us, 600us);
  EXPECT_FALSE(shared.is_contended(now + 1s + 1ms));
}

TEST(PollPolicy, on_a_contended_core_it_polls_briefly_for_a_peer_on_another_core) {
  Thread thread;
  thread.contend();
  thread.repeat(1000, Awaited::kRequest, 10us);
  EXPECT_LE(thread.sleeps, 32);
  thread.repeat(1, Awaited::kRequest, 3ms);
  EXPECT_EQ(thread.polled, PollPolicy::kContendedWindow);
}

TEST(PollPolicy, on_a_contended_core_it_gives_way_to_a_peer_that_needs_the_same_core) {
  Thread thread;
  thread.contend();
  Duration polled{};
  for (int i = 0; i < 1000; ++i) {
    const Duration window = thread.policy.begin_wait(Awaited::kAnswer, thread.now);
    polled += window;
    thread.policy.end_wait(thread.now += window + 5us);  // The peer starts once this one sleeps.
  }
  EXPECT_LT(polled, 1000 * 1us);
}

}  // namespace
}  // namespace farblock::os
