// A volume's limits under a made-up clock, and what they mean for a queue.
#include <list>

#include "block/limit_text.h"
#include "queue_rig.h"

namespace farblock::exports::rig {
namespace {

using namespace std::chrono_literals;

// Clients that keep their queues full, on a volume that takes no time.
class Limits : public ::testing::Test {
 protected:
  struct Client {
    std::vector<volume::Request> requests;
    std::vector<volume::Request*> idle;
    Limiter::Line line;
    double done = 0;
    double done_bytes = 0;
  };

  ~Limits() override {
    for (Client& client : clients) limiter.release_all(client.line);
  }

  Client& add(std::size_t depth, std::uint64_t size_bytes, Op operation = Op::kRead) {
    Client& client = clients.emplace_back();
    client.requests.assign(depth, {.operation = operation, .length_bytes = size_bytes});
    for (volume::Request& request : client.requests) client.idle.push_back(&request);
    return client;
  }

  // Counts from zero. A client sends its next request a tenth of a millisecond after an answer.
  void run(Duration length) {
    for (Client& client : clients) client.done = client.done_bytes = 0;
    wake_ups = 0;
    for (const TimePoint end = now + length; now < end;) {
      TimePoint next = end;
      for (Client& client : clients) {
        serve(client);
        next = std::min(next, client.idle.empty() ? client.line.due() : now + 100us);
      }
      now = next;
    }
  }

  void serve(Client& client) {
    const auto complete = [&](volume::Request& request) {
      client.done += 1;
      client.done_bytes += static_cast<double>(request.length_bytes);
      client.idle.push_back(&request);
    };
    for (volume::Request* request : std::exchange(client.idle, {})) {
      if (limiter.admits(client.line, *request, now)) complete(*request);
    }
    if (client.line.empty() || now < client.line.due()) return;
    ++wake_ups;
    for (auto list = limiter.release(client.line, now); !list.empty();) complete(list.pop());
  }

  TimePoint now = TimePoint(1000h + 123us);
  Limiter limiter;
  std::list<Client> clients;
  int wake_ups = 0;
};

TEST_F(Limits, an_idle_volume_allows_a_burst_of_a_tenth_of_a_second) {
  limiter.set({.iops = 1000}, now);
  now += 1h;
  const Client& client = add(500, kBlock);
  run(1us);
  EXPECT_EQ(client.done, 100);
  EXPECT_EQ(limiter.delayed(), 400U);
}

TEST_F(Limits, the_rate_is_exact_at_any_depth) {
  for (const std::uint64_t iops : {2, 333, 5000}) {
    for (const std::size_t depth : {1, 128}) {
      limiter.set({.iops = iops}, now);
      Client& client = add(depth, kBlock);
      run(1s);
      run(5s);
      EXPECT_NEAR(client.done, 5.0 * iops, 1 + 0.01 * iops) << "depth " << depth;
      limiter.release_all(client.line);
      clients.clear();
    }
  }
}

TEST_F(Limits, queues_get_equal_shares_whatever_their_depths) {
  limiter.set({.iops = 600}, now);
  for (const std::size_t depth : {1024, 32, 1}) add(depth, kBlock);
  run(1s);
  run(5s);
  for (const Client& client : clients) EXPECT_NEAR(client.done, 1000, 50);
}

TEST_F(Limits, requests_larger_than_the_bucket_keep_the_rate_and_do_not_block_small_ones) {
  limiter.set({.bytes_per_second = kMiB}, now);
  const Client& large = add(8, 4 * kMiB);
  run(40s);
  EXPECT_EQ(large.done, 10);

  const Client& small = add(2, kBlock);
  double large_done = 0;
  for (int second = 0; second < 17; ++second) {
    run(1s);
    EXPECT_NEAR(small.done_bytes, 0.5 * kMiB, 0.05 * kMiB);
    large_done += large.done;
  }
  EXPECT_EQ(large_done, 2);
}

TEST_F(Limits, both_limits_can_be_reached_at_once) {
  limiter.set({.iops = 1000, .bytes_per_second = 100 * kMiB}, now);
  const Client& small = add(32, kBlock);
  const Client& large = add(32, kMiB);
  run(1s);
  run(5s);
  EXPECT_NEAR(small.done + large.done, 5000, 100);
  EXPECT_NEAR(small.done_bytes + large.done_bytes, 500.0 * kMiB, 10.0 * kMiB);
}

TEST_F(Limits, a_discard_counts_as_an_operation_with_no_bytes) {
  limiter.set({.iops = 100, .bytes_per_second = kBlock}, now);
  const Client& client = add(4, kGiB, Op::kDiscard);
  run(10s);
  EXPECT_NEAR(client.done, 1010, 1);
}

TEST_F(Limits, a_change_reaches_requests_that_wait_and_waiting_takes_few_wake_ups) {
  limiter.set({.bytes_per_second = kBlock}, now);
  const Client& client = add(16, kMiB);
  run(10s);
  EXPECT_EQ(client.done, 0);
  EXPECT_LE(wake_ups, 101);

  limiter.set({.bytes_per_second = 100 * kMiB}, now);
  run(2s);
  EXPECT_NEAR(client.done, 200, 5);

  limiter.set({.iops = 10}, now);
  run(10s);
  EXPECT_NEAR(client.done, 100, 2);

  limiter.set({}, now);
  run(TokenBucket::kBurst + 1ms);
  EXPECT_GE(client.done, 16);
}

using LimitedQueue = Rig;

TEST_F(LimitedQueue, waiting_requests_fetch_no_data_and_end_when_the_queue_drains_or_closes) {
  serve();
  must(worker.limit_timer.start(*worker.loop));  // It never fires, since the loop does not run.
  exported->limiter.set({.bytes_per_second = kBlock});
  Queue& drained = open_queue(worker);
  Queue& closed = open_queue(worker);
  drained.start(Op::kWrite, 0, true);
  drained.start(Op::kWrite, kBlock);
  closed.start(Op::kWrite, kMiB);
  drained.start(Op::kFlush, 0);
  EXPECT_EQ(drained.results.size(), 1U);
  EXPECT_EQ(drained.fetches + closed.fetches, 0U);

  drained.drain();
  closed.close();
  worker.settle();
  EXPECT_EQ(drained.results, std::vector(3, Errc::kOk));
  EXPECT_TRUE(drained.retired && closed.retired);
  EXPECT_TRUE(is_written(0) && is_written(kBlock) && !is_written(kMiB));
}

TEST(LimitText, gives_the_right_number_or_an_error) {
  EXPECT_EQ(must(block::parse_iops("5000")), 5000U);
  EXPECT_EQ(must(block::parse_iops(1e3)), 1000U);
  for (const Scalar& bad : std::vector<Scalar>{"0", "-1", "", "5k", "1e3", "1.5", "1000000001",
                                               "99999999999999999999999", -1L, 0.5, true}) {
    EXPECT_TRUE(test::failed_with(block::parse_iops(bad), Errc::kInvalidArgument, "such as 5000"))
        << to_text(bad);
  }
  for (const Scalar& good : std::vector<Scalar>{"200MiB", "200M", "200MiB/s", 200L << 20}) {
    EXPECT_EQ(must(block::parse_bandwidth(good)), 200 * kMiB);
  }
  for (const Scalar& bad :
       std::vector<Scalar>{"0", "200", "-1M", "200MB/s", "1Gbit", "1e9", "/s", "99E", -1L, true}) {
    EXPECT_TRUE(test::failed_with(block::parse_bandwidth(bad), Errc::kInvalidArgument, "a second"))
        << to_text(bad);
  }
}

}  // namespace
}  // namespace farblock::exports::rig
