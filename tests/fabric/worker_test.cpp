// Workers: sleeping and waking, many endpoints and threads, and what they leave behind.
#include <filesystem>
#include <future>
#include <thread>

#include "fabric/allocations.h"
#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/fd.h"
#include "os/text/units.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::must;

// One turn of a user's epoll loop. A worker's own timer ends any sleep within a moment, and would
// hide a lost wake-up from a test that only waits.
void poll_or_sleep(Worker& worker) {
  if (!worker.poll() && worker.arm()) os::wait_readable(worker.fd(), 30s);
}

// Runs a worker on a thread of its own.
class Background {
 public:
  explicit Background(Worker& worker)
      : worker_(worker), thread_([this] {
          while (!stopped_) poll_or_sleep(worker_);
        }) {}
  ~Background() {
    worker_.post([this] { stopped_ = true; });
  }

 private:
  Worker& worker_;
  bool stopped_ = false;
  std::jthread thread_;
};

struct Echo final : Handler {
  void on_message(Endpoint& endpoint, Message& message) override {
    EXPECT_OK(endpoint.send_active(message.header(), {}, {.silent = true}));
  }
};

std::size_t open_descriptors() {
  const std::filesystem::directory_iterator entries("/proc/self/fd");
  return std::distance(begin(entries), end(entries));
}

class Workers : public FabricTest {
 protected:
  /// Polls until the worker may sleep, and its descriptor is not readable.
  static bool put_to_sleep(Worker& worker) {
    return test::eventually([&] {
      while (worker.poll()) {
      }
      return worker.arm() && !os::wait_readable(worker.fd(), 0s);
    });
  }

  Echo echo;
};
FABRIC_SUITE(Workers);

TEST_P(Workers, wait_gives_false_when_nothing_happens) {
  connect();
  settle();
  const TimePoint start = os::now();
  EXPECT_TRUE(test::eventually([&] { return !client_node->worker->wait(50ms); }));
  EXPECT_GE(os::now() - start, 50ms);
}

TEST_P(Workers, a_task_from_another_thread_wakes_the_worker_and_runs_in_its_poll) {
  Worker& worker = *client_node->worker;
  std::thread::id ran_on;
  const std::jthread poster([&] {
    std::this_thread::sleep_for(20ms);
    worker.post([&] { ran_on = std::this_thread::get_id(); });
  });
  while (ran_on == std::thread::id()) ASSERT_TRUE(worker.wait(30s));
  EXPECT_EQ(ran_on, std::this_thread::get_id());
}

TEST_P(Workers, each_message_makes_a_sleeping_workers_descriptor_readable) {
  connect();
  Worker& sleeper = *server_node->worker;
  polled = {client_node->worker.get()};
  const std::size_t rounds = scaled(200, 40);
  const TimePoint start = os::now();
  for (std::size_t i = 1; i <= rounds; ++i) {
    ASSERT_TRUE(put_to_sleep(sleeper));
    ASSERT_OK(client->send_active({}, {}, {.silent = true}));
    client_node->worker->submit();
    while (server.messages.size() < i) {
      ASSERT_TRUE(run_until([&] { return os::wait_readable(sleeper.fd(), 0s); }));
      ASSERT_TRUE(put_to_sleep(sleeper));
    }
  }
  // Woken by its timer alone, it would need 250 ms a round.
  EXPECT_LT(os::now() - start, rounds * 125ms);
}

TEST_P(Workers, two_threads_that_sleep_at_every_chance_lose_no_wake_up) {
  connect();
  server->set_handler(echo);
  const Region source = client_node->noise(64 * kKiB);
  const std::size_t rounds = scaled(5000, 50);
  std::size_t slow_rounds = 0;
  const Background background(*server_node->worker);
  for (std::size_t i = 1; i <= rounds; ++i) {
    const TimePoint start = os::now();
    // Now and then a burst, which makes the sender wait for room.
    const std::size_t burst = i % 50 == 0 ? 40 : 1;
    for (std::size_t k = 0; k < burst; ++k) {
      ASSERT_OK(client->send_active({}, source.slice(0, burst == 1 ? 0 : 4096), {.silent = true}));
    }
    while (client.messages.size() < burst) {
      ASSERT_LT(os::now() - start, 30s);
      poll_or_sleep(*client_node->worker);
    }
    client.messages.clear();
    slow_rounds += os::now() - start > 200ms ? 1 : 0;
  }
  EXPECT_LE(slow_rounds, 5U) << "they were woken by the timer";
}

TEST_P(Workers, a_worker_that_only_polls_serves_idle_endpoints_beside_a_busy_one) {
  const std::size_t count = scaled(40, 12);
  std::deque<Recorder> near(count);
  std::deque<Recorder> far(count);
  for (std::size_t i = 0; i < count; ++i) connect(near[i], far[i]);
  connect();
  server->set_handler(echo);
  client.after_message = [&](Message&) {
    client.messages.clear();
    EXPECT_OK(client->send_active({}, {}, {.silent = true}));
  };
  ASSERT_OK(client->send_active({}, {}, {.silent = true}));
  const auto spin_until = [&](const std::function<bool()>& done, Duration limit) {
    for (const TimePoint end = os::now() + limit; !done() && os::now() < end;) {
      for (Worker* worker : polled) worker->poll();
    }
    return done();
  };
  spin_until([] { return false; }, 50ms);
  for (std::size_t i = 0; i < count; ++i) {
    ASSERT_OK(near[i]->send_active(bytes_of(i)));
    ASSERT_TRUE(spin_until([&] { return !far[i].messages.empty(); }, 30s)) << i;
    EXPECT_TRUE(same_bytes(far[i].messages[0].header, bytes_of(i)));
  }
  near[0]->abort();
  EXPECT_TRUE(spin_until([&] { return far[0].closed; }, 30s));
}

TEST_P(Workers, a_listener_places_connections_on_other_threads_which_share_its_regions) {
  constexpr std::size_t kClients = 6;
  const Region source = client_node->noise(kClients * kKiB);
  const Region owned = server_node->zeros(kClients * kKiB, Access::kWrite);
  const Node others[] = {Node(server_node->domain), Node(server_node->domain)};
  std::size_t turn = 0;
  std::atomic<int> accepted[2] = {};
  listener = server_node->listen(
      GetParam(), {.on_request =
                       [&](Request request) {
                         ++accepted[&request.worker() == others[0].worker.get() ? 0 : 1];
                         EXPECT_OK(request.accept(echo));
                       },
                   .place = [&]() -> Worker& { return *others[turn++ % 2].worker; }});
  const Background threads[] = {Background(*others[0].worker), Background(*others[1].worker)};
  std::deque<Recorder> near(kClients);
  for (std::size_t i = 0; i < kClients; ++i) {
    start_connect(near[i], {.timeout = 30s});
    ASSERT_OK(near[i]->write(source.slice(i * kKiB, kKiB), owned.remote(), i * kKiB));
    ASSERT_OK(near[i]->send_active({}));
  }
  for (Recorder& end : near) ASSERT_TRUE(run_until([&] { return !end.messages.empty(); }));
  for (Recorder& end : near) end->close();
  for (Recorder& end : near) ASSERT_TRUE(run_until([&] { return end.closed; }));
  EXPECT_EQ(accepted[0], 3);
  EXPECT_EQ(accepted[1], 3);
  for (const Node& other : others) {
    std::promise<void> seen;
    other.worker->post([&] { seen.set_value(); });
    seen.get_future().wait();  // Orders that thread's copies before the look below.
  }
  EXPECT_TRUE(same_bytes(bytes_in(owned), bytes_in(source)));
}

TEST_P(Workers, a_peer_that_stops_receiving_holds_up_no_other) {
  const Region owned = server_node->noise(256 * kKiB, Access::kRead);
  const Node stalled(GetParam());
  const Region sink = stalled.zeros(256 * kKiB);
  Recorder near;
  Recorder far;
  polled.push_back(stalled.worker.get());
  near.endpoint = must(
      stalled.worker->connect(listener->address(), near, {.timeout = 30s, .key = usual_key()}));
  accept(far);
  ASSERT_TRUE(completes(near, near->read(sink.slice(0, 1), owned.remote(), 0)));
  const std::size_t reads = scaled(200, 4);
  for (std::size_t i = 0; i < reads; ++i) ASSERT_OK(near->read(sink.slice(), owned.remote(), 0));
  stalled.worker->submit();
  polled.pop_back();

  connect();
  EXPECT_TRUE(completes(client, client->flush()));
  polled.push_back(stalled.worker.get());
  for (std::size_t i = 0; i < reads; ++i) ASSERT_OK(next(near).status);
  EXPECT_TRUE(same_bytes(bytes_in(sink), bytes_in(owned)));
}

TEST_P(Workers, connections_and_regions_leave_no_descriptor_behind) {
  const Region copy = client_node->zeros(64);
  const auto come_and_go = [&](bool gracefully) {
    Recorder near;
    Recorder far;
    Region owned = server_node->noise(64, Access::kRead);
    connect(near, far);
    ASSERT_TRUE(completes(near, near->read(copy.slice(), owned.remote(), 0)));
    gracefully ? near->close() : far->abort();
    ASSERT_TRUE(run_until([&] { return near.closed && far.closed; }));
    ASSERT_TRUE(withdraw(owned));
    Recorder rejected;
    start_connect(rejected);
    next_request();
    ASSERT_TRUE(fails_with(rejected, Errc::kRefused));
  };
  come_and_go(true);
  settle();
  const std::size_t before = open_descriptors();
  for (std::size_t i = 0; i < scaled(10, 2); ++i) come_and_go(i % 2 == 0);
  EXPECT_TRUE(run_until([&] { return open_descriptors() <= before; }))
      << open_descriptors() << " are open instead of " << before;
}

TEST_P(Workers, the_steady_path_does_not_allocate) {
  struct Counter final : Handler {
    void on_completion(Endpoint& /*endpoint*/, const Completion& completion) override {
      successes += completion.status == Errc::kOk ? 1 : 0;
    }
    std::size_t successes = 0;
  } counter;
  const Region local = client_node->noise(100'000);
  const Region owned = server_node->zeros(100'000, Access::kReadWrite);
  const Region inbox = server_node->zeros(100'000);
  const RemoteRegion remote = owned.remote();
  connect();
  client->set_handler(counter);
  server->set_handler(counter);
  const auto round = [&] {
    const std::size_t goal = counter.successes + 10;
    const Slice small = local.slice(0, 4096);
    for (const Errc posted :
         {server->receive(inbox.slice(0, 4096)), server->receive_tagged(1, 1, inbox.slice()),
          client->send(small), client->send_tagged(1, local.slice()),
          client->send_active({}, small), client->write(small, remote, 0),
          client->write_with_immediate(small, remote, 0, 1),
          client->read(local.slice(8192, 4096), remote, 0), client->atomic_write(1, remote, 0),
          client->flush()}) {
      if (posted != Errc::kOk) return false;
    }
    for (const TimePoint end = os::now() + 30s; counter.successes < goal && os::now() < end;) {
      for (Worker* worker : polled) worker->poll();
    }
    return counter.successes == goal;
  };
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(round());
  const std::size_t before = allocations();
  ASSERT_NE(before, 0U);
  for (std::size_t i = 0; i < scaled(200, 5); ++i) ASSERT_TRUE(round());
  EXPECT_EQ(allocations(), before);
}

}  // namespace
}  // namespace farblock::fabric
