// Making, refusing and ending connections.
#include <cstring>

#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/clock.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::failed_with;
using test::must;
using test::random_bytes;

using Connecting = FabricTest;
FABRIC_SUITE_ON(Connecting, listen_addresses_of_every_form());

TEST_P(Connecting, private_data_and_identities_cross_both_ways) {
  auto asked = random_bytes(kMaxPrivateDataBytes, 1);
  const auto answered = random_bytes(kMaxPrivateDataBytes, 2);
  start_connect(client, {.endpoint = {.private_data = asked}, .client_id = 77});
  std::memset(asked.data(), 0, asked.size());
  EXPECT_FALSE(client->connected());

  Request request = next_request();
  EXPECT_TRUE(same_bytes(request.private_data(), random_bytes(kMaxPrivateDataBytes, 1)));
  EXPECT_EQ(request.client_id(), 77U);
  EXPECT_NE(request.peer_address(), "");
  EXPECT_EQ(&request.worker(), server_node->worker.get());
  server.endpoint = must(request.accept(server, {.private_data = answered}));
  EXPECT_TRUE(failed_with(request.accept(server), Errc::kDisconnected));
  ASSERT_TRUE(run_until([&] { return client.connected && server.connected; }));

  EXPECT_TRUE(same_bytes(client->peer_data(), answered));
  EXPECT_TRUE(same_bytes(server->peer_data(), random_bytes(kMaxPrivateDataBytes, 1)));
  EXPECT_EQ(server->client_id(), 77U);
  EXPECT_NE(client->peer_instance(), server->peer_instance());
  EXPECT_EQ(client->peer_address(), listener->address());
  EXPECT_EQ(&client->worker(), client_node->worker.get());
  EXPECT_EQ(client->worker().domain().scheme(), scheme());
  EXPECT_GE(client->limits().inline_bytes, 4096U);
  // On ucx it depends on the device.
  EXPECT_EQ(client->limits().one_sided,
            scheme() == "ucx" ? server->limits().one_sided : scheme() != "tcp");
}

TEST_P(Connecting, a_rejection_carries_its_reason_and_code) {
  start_connect(client);
  next_request().reject("come back tomorrow", Errc::kBusy);
  ASSERT_TRUE(fails_with(client, Errc::kBusy));
  EXPECT_TRUE(client.error->message.ends_with("come back tomorrow")) << client.error->message;
  EXPECT_FALSE(client.connected);
}

TEST_P(Connecting, nobody_listening_is_a_refusal_that_names_the_address) {
  const std::string address = listener->address();
  listener.reset();
  client.endpoint = must(client_node->worker->connect(address, client));
  const bool accepted =
      client->send({}, {.silent = true}) == Errc::kOk;  // Unless it knows already.
  EXPECT_TRUE(fails_with(client, Errc::kRefused, address));
  ASSERT_EQ(client.completions.size(), accepted ? 1U : 0U);
  for (const Completion& sent : client.completions) EXPECT_EQ(sent.status, Errc::kRefused);
}

TEST_P(Connecting, a_listener_can_choose_its_own_place) {
  listener = server_node->listen(std::string(scheme()), {.on_request = [&](Request request) {
                                   requests.push_back(std::move(request));
                                 }});
  connect();
  EXPECT_TRUE(completes(client, client->flush()));
}

using Connection = FabricTest;
FABRIC_SUITE(Connection);

TEST_P(Connection, wrong_arguments_are_refused_at_once) {
  Worker& worker = *client_node->worker;
  const auto too_much = random_bytes(kMaxPrivateDataBytes + 1, 1);
  const std::string other = scheme() == "shm" ? "tcp://127.0.0.1:0" : "shm:other";
  EXPECT_TRUE(failed_with(worker.connect("nonsense", client), Errc::kInvalidArgument, "nonsense"));
  EXPECT_TRUE(failed_with(worker.connect(other, client), Errc::kInvalidArgument, other));
  for (const ConnectOptions& options :
       {ConnectOptions{.endpoint = {.private_data = too_much}},
        ConnectOptions{.endpoint = {.depth = 0}}, ConnectOptions{.source = "not an address"}}) {
    EXPECT_TRUE(
        failed_with(worker.connect(listener->address(), client, options), Errc::kInvalidArgument));
  }
  EXPECT_TRUE(failed_with(Domain::open("pigeon://home"), Errc::kInvalidArgument, "pigeon"));

  start_connect(client);
  Request request = next_request();
  EXPECT_TRUE(
      failed_with(request.accept(server, {.private_data = too_much}), Errc::kInvalidArgument));
  EXPECT_OK(request.accept(server));
}

TEST_P(Connection, a_dropped_request_is_rejected) {
  start_connect(client);
  next_request();
  EXPECT_TRUE(fails_with(client, Errc::kRefused));
}

TEST_P(Connection, a_request_is_rejected_when_its_listener_closes) {
  start_connect(client);
  Request request = next_request();
  listener.reset();
  EXPECT_TRUE(fails_with(client, Errc::kRefused));
  EXPECT_TRUE(failed_with(request.accept(server), Errc::kDisconnected));
}

TEST_P(Connection, a_request_is_rejected_at_its_deadline) {
  listen({.timeout = 1s});
  start_connect(client, {.timeout = 1min});
  Request request = next_request();
  EXPECT_TRUE(fails_with(client, Errc::kTimedOut, "not answered"));
  EXPECT_TRUE(failed_with(request.accept(server), Errc::kDisconnected));
}

TEST_P(Connection, a_connect_ends_at_its_deadline_when_the_server_does_not_run) {
  polled = {client_node->worker.get()};
  const TimePoint start = os::now();
  start_connect(client, {.timeout = 200ms});
  ASSERT_TRUE(run_until([&] { return client.error.has_value(); }));
  EXPECT_GT(os::now() - start, 150ms);
  polled.push_back(server_node->worker.get());
  EXPECT_TRUE(fails_with(client, Errc::kTimedOut, listener->address()));
}

TEST_P(Connection, a_connect_can_be_aborted) {
  start_connect(client);
  ASSERT_OK(client->send({}));
  Request request = next_request();
  client->abort();
  ASSERT_TRUE(run_until([&] { return client.closed; }));
  EXPECT_EQ(next(client).status, Errc::kCancelled);
  EXPECT_FALSE(client.connected);
  // The server learns of it before it answers, or after.
  if (request.accept(server)) {
    EXPECT_TRUE(fails_with(server, Errc::kDisconnected));
  }
}

TEST_P(Connection, posts_made_before_it_is_reported_arrive_after_in_order) {
  start_connect(client);
  for (const char* word : {"a", "b", "c"}) ASSERT_OK(client->send_active(bytes_of_text(word)));
  accept(server);
  for (const char* word : {"x", "y", "z"}) ASSERT_OK(server->send_active(bytes_of_text(word)));
  ASSERT_TRUE(run_until([&] { return server.messages.size() + client.messages.size() == 6; }));
  std::string order;
  for (const auto& message : server.messages) order += text_of(message.header);
  for (const auto& message : client.messages) order += text_of(message.header);
  EXPECT_EQ(order, "abcxyz");
}

TEST_P(Connection, the_peer_instance_changes_only_with_its_domain) {
  connect();
  Recorder near[2];
  Recorder far[2];
  connect(near[0], far[0]);
  EXPECT_EQ(near[0]->peer_instance(), client->peer_instance());
  listener.reset();
  server_node.emplace(GetParam());
  polled.back() = server_node->worker.get();
  const std::uint64_t before = client->peer_instance();
  listen();
  connect(near[1], far[1]);
  EXPECT_NE(near[1]->peer_instance(), before);
}

TEST_P(Connection, a_graceful_close_finishes_what_was_accepted) {
  const Region source = client_node->noise(200'000);
  const Region copy = client_node->zeros(200'000);
  const Region remote = server_node->zeros(200'000, Access::kReadWrite);
  connect();
  std::byte unused{};
  ASSERT_OK(client->receive(Slice(&unused, 1), 9));
  ASSERT_OK(client->write(source.slice(), remote.remote(), 0, {.context = 1}));
  ASSERT_OK(client->read(copy.slice(), remote.remote(), 0, {.context = 2}));
  ASSERT_OK(client->send_active(bytes_of_text("last"), {}, {.context = 3}));
  client->close();
  EXPECT_EQ(client->send({}), Errc::kDisconnected);
  ASSERT_TRUE(run_until([&] { return client.closed && server.closed; }));

  EXPECT_FALSE(client.error || server.error);
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
  EXPECT_EQ(server.messages.size(), 1U);
  ASSERT_EQ(client.completions.size(), 4U);
  for (std::size_t i = 0; i < 3; ++i) {
    EXPECT_EQ(client.completions[i].context, i + 1);
    EXPECT_OK(client.completions[i].status);
  }
  EXPECT_NE(client.completions[3].status, Errc::kOk);
}

TEST_P(Connection, both_ends_may_close_at_once) {
  connect();
  client->close();
  server->close();
  ASSERT_TRUE(run_until([&] { return client.closed && server.closed; }));
  EXPECT_FALSE(client.error || server.error);
}

TEST_P(Connection, an_abort_cancels_each_operation_once_and_the_peer_is_told) {
  connect();
  const Region large = client_node->noise(client->limits().inline_bytes + 1);
  ASSERT_OK(client->send(large.slice(), {.context = 1, .silent = true}));
  ASSERT_OK(client->receive({}, 2));
  ASSERT_OK(client->flush({.context = 4, .fence = true}));
  client->abort();
  EXPECT_EQ(client->flush(), Errc::kDisconnected);
  EXPECT_EQ(client->receive({}), Errc::kDisconnected);
  EXPECT_TRUE(fails_with(server, Errc::kDisconnected));
  ASSERT_TRUE(run_until([&] { return client.closed; }));
  std::uint64_t contexts = 0;
  for (const Completion& completion : client.completions) {
    EXPECT_EQ(completion.status, Errc::kCancelled);
    contexts += completion.context;
  }
  EXPECT_EQ(contexts, 7U);
  EXPECT_EQ(client.completions.size(), 3U);
}

TEST_P(Connection, an_operation_that_waits_too_long_ends_it_but_a_receive_may_wait) {
  connect({.timeout = 200ms});
  ASSERT_OK(client->receive({}));
  EXPECT_FALSE(run_until([&] { return client.error.has_value(); }, 400ms));
  const Region large = client_node->noise(client->limits().inline_bytes + 1);
  ASSERT_OK(client->send(large.slice()));
  EXPECT_TRUE(fails_with(client, Errc::kTimedOut));
  ASSERT_EQ(client.completions.size(), 2U);
  EXPECT_EQ(client.completions[0].status, Errc::kTimedOut);
}

TEST_P(Connection, an_answer_that_came_during_our_own_pause_is_not_late) {
  connect({.timeout = 500ms});
  polled = {client_node->worker.get()};
  ASSERT_OK(client->flush());
  run_until([] { return false; }, 100ms);  // Its wait is being watched by now.
  polled = {server_node->worker.get()};
  run_until([] { return false; }, 500ms);
  polled.push_back(client_node->worker.get());
  EXPECT_OK(next(client).status);
  EXPECT_TRUE(completes(client, client->flush()));
}

TEST_P(Connection, a_graceful_close_has_a_deadline) {
  connect({.timeout = 200ms});
  polled = {client_node->worker.get()};
  ASSERT_OK(client->flush());
  client->close();
  ASSERT_TRUE(run_until([&] { return client.error.has_value(); }));
  polled.push_back(server_node->worker.get());
  EXPECT_TRUE(fails_with(client, Errc::kTimedOut));
}

TEST_P(Connection, keep_alive_spares_a_quiet_peer_and_ends_a_silent_one) {
  connect({.keep_alive = 600ms});
  EXPECT_FALSE(run_until([&] { return client.error.has_value(); }, 900ms));
  polled = {client_node->worker.get()};
  ASSERT_TRUE(run_until([&] { return client.error.has_value(); }));
  EXPECT_TRUE(failed_with(*client.error, Errc::kTimedOut, "silent"));
}

TEST_P(Connection, destroying_a_worker_calls_no_handler_and_the_peer_is_told) {
  connect();
  ASSERT_OK(client->receive({}));
  polled = {server_node->worker.get()};
  client_node.reset();
  EXPECT_TRUE(fails_with(server, Errc::kDisconnected));
  EXPECT_FALSE(client.closed || client.error || !client.completions.empty());
}

TEST_P(Connection, a_handler_may_connect_accept_post_and_close) {
  Recorder second;
  Recorder accepted;
  connect();
  listener = server_node->listen(GetParam(), {.on_request = [&](Request request) {
                                   accepted.endpoint = must(request.accept(accepted));
                                   EXPECT_OK(accepted->send_active(bytes_of_text("hello")));
                                 }});
  client.after_message = [&](Message&) {
    start_connect(second);
    client->abort();
  };
  second.after_message = [&](Message&) {
    listener.reset();
    second->close();
  };
  ASSERT_OK(server->send_active({}));
  ASSERT_OK(server->send_active({}));
  ASSERT_TRUE(run_until([&] { return client.closed && second.closed && accepted.closed; }));
  EXPECT_EQ(client.messages.size(), 1U);
  EXPECT_EQ(second.messages.size(), 1U);
}

TEST_P(Connection, the_handler_can_be_replaced) {
  connect();
  Recorder successor;
  successor.connected = true;
  server->set_handler(successor);
  ASSERT_OK(client->send_active({}));
  ASSERT_TRUE(run_until([&] { return successor.messages.size() == 1; }));
  EXPECT_TRUE(server.messages.empty());
}

}  // namespace
}  // namespace farblock::fabric
