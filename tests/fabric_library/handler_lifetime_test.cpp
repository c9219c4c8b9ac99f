// How a pool's handlers end, and what they may wait for and destroy.
#include <future>

#include "fabric/core/connection.h"
#include "handler_rig.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::failed_with;
using test::must;

class HandlerLifetimes : public HandlerRig {};

TEST_P(HandlerLifetimes, on_closed_tells_a_close_from_a_loss_and_then_the_handler_goes) {
  Channel<std::weak_ptr<PoolHandler>> handlers;
  const auto on_request = [&](const Request&) {
    auto handler = std::make_shared<Scripted>(Script{.closed = note_ending()});
    handlers.put(handler);
    return handler;
  };
  server = must(server_pool->serve(place(), {on_request}));
  new_client();
  EXPECT_FALSE(endings.take());
  const std::weak_ptr<PoolHandler> first = handlers.take();
  EXPECT_TRUE(test::eventually([&] { return first.expired(); }));

  client = new_client();
  { const SharedEndpoint dropped = client->share(); }
  EXPECT_OK(client->flush().wait().status);
  client->share().abort();
  EXPECT_TRUE(failed_with(endings.take().value_or(Error{}), Errc::kDisconnected));
  stop();
}

TEST_P(HandlerLifetimes, an_exception_ends_only_its_own_connection) {
  server_pool = must(WorkerPool::create(server_domain));
  const auto work = [](const SharedEndpoint& peer, PoolMessage& message) {
    if (text_of(message.header()) == "throw") throw std::runtime_error("bad\nrequest");
    EXPECT_EQ(text_of(message.header()), "fine");
    echo(peer, message);
  };
  const auto closed = [&](const SharedEndpoint& peer) {
    endings.put(peer.error());
    throw 7;
  };
  serve({.message = work, .closed = closed});
  client = new_client();
  const SharedEndpoint unlucky = new_client();
  EXPECT_OK(unlucky.send_active_copy(bytes_of_text("throw")));
  static_cast<void>(unlucky.send_active_copy(bytes_of_text("never delivered")));
  const Error error = endings.take().value_or(Error{});
  EXPECT_TRUE(failed_with(error, Errc::kCancelled, printable("exception: bad\nrequest")));
  say("fine");
  EXPECT_EQ(next_answer(), "fine");
}

TEST_P(HandlerLifetimes, destroying_a_server_waits_for_a_running_handler_and_sends_its_answer) {
  Channel<bool> go_on;
  const auto work = [&](const SharedEndpoint& peer, PoolMessage& message) {
    echo(peer, message);
    notes.put("entered");
    go_on.take();
  };
  serve({.message = work, .closed = note_ending()});
  client = new_client();
  say("last");
  notes.take();
  auto destroyed = std::async(std::launch::async, [&] { server.reset(); });
  EXPECT_EQ(destroyed.wait_for(20ms), std::future_status::timeout);
  go_on.put(true);
  destroyed.get();
  ASSERT_EQ(endings.size(), 1U);
  EXPECT_FALSE(endings.take());
  EXPECT_EQ(next_answer(), "last");
}

TEST_P(HandlerLifetimes, destroying_an_endpoint_ends_the_wait_of_its_handler) {
  serve({});
  const auto wait_for_ever = [&](const SharedEndpoint& peer) {
    char byte = 0;
    Pending receive = peer.receive({&byte, 1});
    notes.put("waiting");
    EXPECT_EQ(receive.wait().status, Errc::kDisconnected);
  };
  auto handler =
      std::make_shared<Scripted>(Script{.connected = wait_for_ever, .closed = note_ending()});
  client = must(client_pool.connect_with_handler(server->address(), handler, patient));
  notes.take();
  client.reset();
  EXPECT_EQ(endings.size(), 1U);
  EXPECT_EQ(handler.use_count(), 1);
}

TEST_P(HandlerLifetimes, a_handler_destroys_its_own_endpoint) {
  serve({.message =
             [](const SharedEndpoint& peer, PoolMessage& message) {
               echo(peer, message);
               echo(peer, message);
             },
         .closed = note_ending()});
  const auto drop = [&](const SharedEndpoint& peer, PoolMessage&) {
    client.reset();
    notes.put(std::string(describe(peer.flush().wait().status)));
  };
  const Script script{.message = drop, .closed = [&](const auto&) { notes.put("closed"); }};
  client = must(client_pool.connect_with_handler(server->address(),
                                                 std::make_shared<Scripted>(script), patient));
  EXPECT_OK(client->share().send_active_copy({}));
  EXPECT_EQ(notes.take(), describe(Errc::kDisconnected));
  EXPECT_EQ(notes.take(), "closed");
  EXPECT_FALSE(endings.take());
}

TEST_P(HandlerLifetimes, a_handler_destroys_its_server_a_listener_and_its_pool) {
  // The pool's threads end by themselves, and only then let go of the domain and its log.
  auto log_token = std::make_shared<int>();
  const std::weak_ptr<int> domain_alive = log_token;
  server_pool = must(WorkerPool::create(
      must(Domain::open(GetParam(), {.log = [token = std::move(log_token)](auto, auto) {}})),
      {.workers = 2}));
  std::optional<PoolListener> listener = must(server_pool->listen(place()));
  Channel<bool> go_on;
  const auto shut_down = [&](const SharedEndpoint& peer, PoolMessage& message) {
    go_on.take();
    echo(peer, message);
    listener.reset();
    server.reset();
    server_pool.reset();
  };
  serve({.message = shut_down, .closed = note_ending()});
  client = new_client();
  const SharedEndpoint on_the_other_thread = new_client();
  go_on.put(true);
  say("bye");
  EXPECT_EQ(next_answer(), "bye");
  EXPECT_FALSE(endings.take());
  EXPECT_FALSE(endings.take());
  EXPECT_TRUE(test::eventually([&] { return domain_alive.expired(); }));
}

TEST_P(HandlerLifetimes, handlers_on_two_threads_wait_for_each_others_connections) {
  Channel<SharedEndpoint> connected;
  std::vector<SharedEndpoint> peers;
  std::mutex peers_mutex;
  std::atomic<int> entered = 0;
  const auto relay = [&](const SharedEndpoint& from, PoolMessage& message) {
    std::unique_lock lock(peers_mutex);
    const SharedEndpoint other = peers.at(1 - from.client_id()).share();
    lock.unlock();
    ++entered;
    EXPECT_TRUE(test::eventually([&] { return entered == 2; }));
    EXPECT_OK(other.flush().wait().status);
    char byte = 0;
    EXPECT_FALSE(other.receive({&byte, 1}).wait_for(0s));  // Its destructor cancels it.
    EXPECT_OK(other.send_active(message.header()).wait().status);
  };
  serve({.connected = [&](const auto& peer) { connected.put(peer.share()); }, .message = relay});
  std::vector<SharedEndpoint> clients;
  for (patient.client_id = 0; patient.client_id < 2; ++patient.client_id) {
    clients.push_back(new_client());
    const std::lock_guard lock(peers_mutex);
    peers.push_back(connected.take());
  }
  for (const SharedEndpoint& each : clients) {
    EXPECT_OK(each.send_active_copy(bytes_of_text(std::to_string(each.client_id()))));
  }
  for (int count = 0; count < 2; ++count) {
    const PoolMessage answer = answers.take();
    EXPECT_EQ(text_of(answer.header()), std::to_string(1 - answer.endpoint().client_id()));
  }
  stop();
}

TEST_P(HandlerLifetimes, a_handler_connects_through_its_own_thread_and_accepts) {
  server_pool = must(WorkerPool::create(server_domain));
  const PoolListener backend = must(server_pool->listen(place()));
  std::jthread backend_thread([&] {
    const SharedEndpoint peer = must(backend.accept(30s));
    EXPECT_OK(peer.send({"from behind", 11}).wait().status);
  });
  serve({.message = [&](const SharedEndpoint& peer, PoolMessage&) {
    const SharedEndpoint behind = must(server_pool->connect(backend.address(), {.timeout = 30s}));
    std::string text(11, '.');
    EXPECT_OK(behind.receive(std::span(text)).wait().status);
    EXPECT_TRUE(failed_with(backend.accept(1ms), Errc::kTimedOut));
    EXPECT_OK(peer.send_active_copy(bytes_of_text(text)));
  }});
  client = new_client();
  say("");
  EXPECT_EQ(next_answer(), "from behind");
  backend_thread.join();
  stop();
}

TEST_P(HandlerLifetimes, a_log_callback_inside_a_pools_worker_waits_for_another_pool) {
  serve({.message = keep_in(kept)});
  client = new_client();
  const auto forward = [&](LogLevel level, std::string_view line) {
    if (level != LogLevel::kWarning || line.find("turned away") == std::string_view::npos) return;
    EXPECT_OK(client->send_active({}, {line.data(), line.size()}).wait().status);
  };
  const WorkerPool logging =
      must(WorkerPool::create(must(Domain::open(GetParam(), {.log = forward}))));
  KeyRing keys;
  ASSERT_OK(keys.replace({{"alice", key_number(1)}}));
  const PoolListener listener = must(logging.listen(place(), keys));
  patient.key = key_number(2);
  EXPECT_TRUE(failed_with(client_pool.connect(listener.address(), patient), Errc::kAccessDenied));
  EXPECT_TRUE(text_of(kept.take().payload()).starts_with("turned away"));
}

TEST_P(HandlerLifetimes, a_child_of_fork_can_drop_a_server_and_a_kept_message) {
  serve({.message = keep_in(kept)});
  client = new_client();
  say("before");
  std::optional<PoolMessage> message = kept.take();
  EXPECT_TRUE(holds_in_a_child([&] {
    const ServeOptions options{[](const Request&) { return std::make_shared<PoolHandler>(); }};
    const bool refused = text_of(message->header()) == "before" &&
                         message->endpoint().send_active_copy({}) == Errc::kDisconnected &&
                         failed_with(server_pool->serve(place(), options), Errc::kDisconnected);
    message.reset();
    stop();
    server_pool.reset();
    return refused;
  }));
  say("after");
  EXPECT_EQ(text_of(kept.take().header()), "after");
}

FABRIC_SUITE(HandlerLifetimes);

/// One provider is enough, and the others would take long to move this much.
class HandlerLimits : public HandlerRig {};

TEST_P(HandlerLimits, a_peer_that_ignores_the_pause_loses_its_connection) {
  serve({.message = keep_in(kept), .closed = note_ending()});
  Recorder flooder;
  const Node node(client_domain);
  flooder.endpoint = must(node.worker->connect(server->address(), flooder, patient));
  while (!flooder.connected && !flooder.closed) node.worker->wait(10ms);
  const std::vector<std::byte> data(4096);
  while (!flooder.closed && flooder->posted() < 100'000) {
    auto& queue = static_cast<detail::Connection*>(flooder.endpoint)->send_queue;
    ASSERT_TRUE(queue.on_frame({.type = wire::Type::kPause, .value = 0}, {}));
    static_cast<void>(flooder->send_active({}, slice_of(data), {.silent = true}));
    node.worker->poll();
  }
  EXPECT_TRUE(failed_with(endings.take().value_or(Error{}), Errc::kNoResources, "64 MiB"));
  EXPECT_LT(kept.size(), 17'000U);
}

FABRIC_SUITE_ON(HandlerLimits, tcp_addresses());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HandlerLimits);

}  // namespace
}  // namespace farblock::fabric
