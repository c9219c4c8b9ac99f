// The mailbox, the background pool and the poll-then-sleep loop.
#include "os/thread/loop.h"

#include <future>
#include <random>

#include "support/testing.h"

namespace farblock::os {
namespace {

using test::eventually;
using test::must;

TEST(Mailbox, runs_tasks_in_order_and_is_readable_only_while_it_has_some) {
  const auto mailbox = must(Mailbox::create());
  EXPECT_FALSE(mailbox->run());
  std::vector<int> order;
  for (int i = 0; i < 3; ++i) mailbox->post([&order, i] { order.push_back(i); });
  EXPECT_TRUE(wait_readable(mailbox->fd(), {}));
  EXPECT_TRUE(mailbox->run());
  EXPECT_EQ(order, (std::vector{0, 1, 2}));
  EXPECT_FALSE(wait_readable(mailbox->fd(), {}));
}

TEST(Mailbox, once_closed_it_drops_tasks_and_frees_what_they_own) {
  const auto mailbox = must(Mailbox::create());
  const auto runs = std::make_shared<int>();
  EXPECT_TRUE(mailbox->post([runs] { ++*runs; }));
  mailbox->close();
  EXPECT_FALSE(mailbox->post([runs] { ++*runs; }));
  EXPECT_FALSE(mailbox->run());
  EXPECT_EQ(*runs, 0);
  EXPECT_EQ(runs.use_count(), 1);
}

TEST(Background, a_blocked_task_does_not_hold_up_the_next) {
  std::promise<void> release;
  std::promise<void> done;
  const auto finished = done.get_future();
  ASSERT_OK(run_in_background([released = release.get_future(), end = std::move(done)]() mutable {
    released.wait();
    end.set_value();
  }));
  ASSERT_OK(run_in_background([opener = std::move(release)]() mutable { opener.set_value(); }));
  EXPECT_EQ(finished.wait_for(std::chrono::seconds(30)), std::future_status::ready);
}

// Work that rings its doorbell only while the poller is armed, as a shared ring does.
class Counter final : public Poller {
 public:
  void add() {
    ++added_;
    if (armed_.exchange(false)) doorbell.signal();
  }

  bool poll() override {
    ++polls;
    armed_ = false;
    doorbell.clear();
    const int now_added = added_;
    return taken.exchange(now_added) != now_added || always_busy;
  }

  bool arm() override {
    armed_ = true;
    return added_ == taken;
  }

  const EventFd doorbell = must(EventFd::create());
  std::atomic<int> taken{0};
  std::atomic<int> polls{0};
  bool always_busy = false;

 private:
  std::atomic<int> added_{0};
  std::atomic<bool> armed_{false};
};

class Looping : public ::testing::Test {
 protected:
  void watch(Counter& counter) {
    thread_->call([&] { EXPECT_OK(thread_->loop().watch(counter, counter.doorbell.fd())); });
  }

  static bool is_left_alone(const Counter& counter) {
    const int before = counter.polls;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return counter.polls == before;
  }

  Counter first_;
  Counter second_;
  std::unique_ptr<LoopThread> thread_ = must(LoopThread::start("test-loop"));
};

TEST_F(Looping, no_wake_up_is_lost_between_polling_and_sleeping) {
  watch(first_);
  for (int round = 1; round <= 300; ++round) {
    std::this_thread::sleep_for(PollPolicy::kMaxWindow * (round % 20) / 10);
    first_.add();
    ASSERT_TRUE(eventually([&] { return first_.taken == round; }));
  }
}

// Each round follows the last at once or after a pause, so the loop keeps changing its mind.
TEST_F(Looping, no_wake_up_is_lost_while_the_load_changes) {
  watch(first_);
  std::minstd_rand random(1);
  for (int round = 1; round <= 20'000; ++round) {
    const Duration pause(round / 200 % 2 == 0 ? 0 : random() % 100'000);
    for (const TimePoint end = now() + pause; now() < end;) relax_cpu();
    first_.add();
    const auto taken = [&] { return first_.taken == round; };
    const auto nap = [](Duration) { std::this_thread::sleep_for(std::chrono::microseconds(1)); };
    ASSERT_TRUE(
        Waiter::of_this_thread().wait(Awaited::kAnswer, std::chrono::seconds(30), taken, nap));
  }
}

TEST_F(Looping, under_a_light_load_it_sleeps_after_each_request_without_polling) {
  constexpr int kRounds = 100;
  watch(first_);
  for (int round = 1; round <= kRounds; ++round) {
    std::this_thread::sleep_for(10 * PollPolicy::kMaxWindow);
    first_.add();
    ASSERT_TRUE(eventually([&] { return first_.taken == round; }));
  }
  // One poll finds the request and one finds no more. A window of polling is hundreds.
  EXPECT_LT(first_.polls, 20 * kRounds);
}

TEST_F(Looping, with_busy_polling_an_idle_source_is_polled_on_and_tasks_still_run) {
  thread_ = must(LoopThread::start("test-loop", {.busy_poll = true}));
  watch(first_);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const int before = first_.polls;
  EXPECT_TRUE(eventually([&] { return first_.polls > before + 1000; }));
  first_.add();
  EXPECT_TRUE(eventually([&] { return first_.taken == 1; }));
}

TEST_F(Looping, with_busy_polling_many_idle_sources_are_left_alone_and_still_heard) {
  std::vector<Counter> counters(40);
  thread_ = must(LoopThread::start("test-loop", {.busy_poll = true}));
  for (Counter& counter : counters) watch(counter);
  EXPECT_TRUE(eventually([&] { return is_left_alone(counters.front()); }));
  counters.front().add();
  EXPECT_TRUE(eventually([&] { return counters.front().taken == 1; }));
  thread_.reset();
}

TEST_F(Looping, an_idle_source_is_left_alone_and_still_heard_beside_a_busy_one) {
  first_.always_busy = true;
  watch(first_);
  watch(second_);
  EXPECT_TRUE(eventually([&] { return is_left_alone(second_); }));
  second_.add();
  EXPECT_TRUE(eventually([&] { return second_.taken == 1; }));
}

TEST_F(Looping, a_forgotten_source_is_not_polled_again) {
  first_.always_busy = true;
  watch(first_);
  thread_->call([&] {
    thread_->loop().unwatch(first_.doorbell.fd());
    thread_->loop().forget(first_);
  });
  first_.doorbell.signal();
  EXPECT_TRUE(is_left_alone(first_));
}

TEST_F(Looping, tasks_of_many_threads_all_run_before_it_stops) {
  int runs = 0;
  {
    std::vector<std::jthread> posters(4);
    for (std::jthread& poster : posters) {
      poster = std::jthread([&] {
        for (int i = 0; i < 1000; ++i) thread_->loop().post([&runs] { ++runs; });
      });
    }
  }
  const auto mailbox = thread_->loop().mailbox();
  thread_.reset();
  EXPECT_EQ(runs, 4000);
  EXPECT_FALSE(mailbox->post([] {}));
}

TEST(LoopThread, is_pinned_to_its_core_and_refuses_one_that_is_not_there) {
  const unsigned cpu = usable_cpus().back();
  std::vector<unsigned> allowed;
  must(LoopThread::start("test-loop", {cpu}))->call([&] { allowed = usable_cpus(); });
  EXPECT_EQ(allowed, std::vector{cpu});
  EXPECT_TRUE(test::failed_with(LoopThread::start("test-loop", {100'000}), Errc::kInvalidArgument,
                                "choose from"));
}

}  // namespace
}  // namespace farblock::os
