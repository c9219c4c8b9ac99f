// What a pool's handlers receive, how they answer, and how a fast peer is slowed down.
#include <set>

#include "handler_rig.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::failed_with;
using test::must;

// More than any provider sends inline.
constexpr std::size_t kOfferedBytes = 160 * 1024;

class Handlers : public HandlerRig {};

/// Answers each message with how many its own connection has had.
class CountingHandler final : public PoolHandler {
 public:
  explicit CountingHandler(Channel<std::thread::id>& threads) : threads_(threads) {}

  void on_connected(const SharedEndpoint&) override { threads_.put(std::this_thread::get_id()); }
  void on_message(const SharedEndpoint& peer, PoolMessage message) override {
    EXPECT_EQ(text_of(message.header()), std::to_string(count_));
    ++count_;
    EXPECT_OK(peer.send_active_copy(bytes_of_text(fmt::format("{}:{}", peer.client_id(), count_))));
  }

 private:
  Channel<std::thread::id>& threads_;
  std::size_t count_ = 0;
};

TEST_P(Handlers, each_connection_has_its_own_state_and_order_and_the_threads_share_them) {
  Channel<std::thread::id> threads;
  const auto on_request = [&](const Request&) {
    return std::make_shared<CountingHandler>(threads);
  };
  server = must(server_pool->serve(place(), {on_request}));
  const std::size_t count = scaled(500, 20);
  std::vector<SharedEndpoint> clients;
  for (patient.client_id = 0; patient.client_id < 4; ++patient.client_id) {
    clients.push_back(new_client());
  }
  for (std::size_t number = 0; number < count; ++number) {
    for (const SharedEndpoint& each : clients) {
      ASSERT_OK(each.send_active_copy(bytes_of_text(std::to_string(number))));
    }
  }
  std::array<std::size_t, 4> answered{};
  for (std::size_t left = clients.size() * count; left != 0; --left) {
    const PoolMessage answer = answers.take();
    const std::uint64_t id = answer.endpoint().client_id();
    ASSERT_EQ(text_of(answer.header()), fmt::format("{}:{}", id, ++answered.at(id)));
  }
  EXPECT_EQ((std::set{threads.take(), threads.take(), threads.take(), threads.take()}.size()), 2U);
  stop();
}

TEST_P(Handlers, neither_side_loses_a_first_message_or_one_just_before_the_close) {
  const auto greet_and_close = [](const SharedEndpoint& peer) {
    for (const char* word : {"one", "two", "three"}) {
      EXPECT_OK(peer.send_active_copy(bytes_of_text(word)));
    }
    peer.close();
    EXPECT_EQ(peer.send_active_copy({}), Errc::kDisconnected);
  };
  const Script hear{.message = keep_in(answers), .closed = note_ending()};
  const auto expect_greeting = [&] {
    EXPECT_FALSE(endings.take());
    ASSERT_EQ(answers.size(), 3U);
    for (const char* word : {"one", "two", "three"}) EXPECT_EQ(next_answer(), word);
  };

  // With one slot, two of the copies still wait for it at the close.
  serve({.connected = greet_and_close}, {.depth = 1});
  client = must(client_pool.connect_with_handler(server->address(),
                                                 std::make_shared<Scripted>(hear), patient));
  expect_greeting();

  const PoolListener listener = must(server_pool->listen(place()));
  std::jthread connector([&] {
    const auto greeter = std::make_shared<Scripted>(Script{.connected = greet_and_close});
    client = must(client_pool.connect_with_handler(listener.address(), greeter, patient));
  });
  const auto accepted = listener.accept_with_handler(30s, std::make_shared<Scripted>(hear));
  connector.join();
  ASSERT_OK(accepted);
  expect_greeting();
}

TEST_P(Handlers, on_request_sees_the_peer_and_chooses_its_private_data_or_refuses_it) {
  KeyRing keys;
  ASSERT_OK(keys.replace({{"alice", key_number(1)}}));
  const auto on_request = [](const Request& request) -> Result<std::shared_ptr<PoolHandler>> {
    EXPECT_EQ(request.key_name(), "alice");
    if (request.client_id() == 1) return fail(Errc::kBusy, "come back later");
    if (request.client_id() == 2) throw std::runtime_error("a secret");
    if (request.client_id() == 3) return nullptr;
    auto handler = std::make_shared<PoolHandler>();
    handler->private_data.assign(request.private_data().begin(), request.private_data().end());
    return handler;
  };
  server = must(server_pool->serve(
      place(), {on_request, {.private_data = bytes_of_text(std::string("usual"))}, keys}));
  patient.key = key_number(1);
  const auto connect_as = [&](std::uint64_t id) {
    patient.client_id = id;
    const Script never{.connected = [](const auto&) { ADD_FAILURE(); }, .closed = note_ending()};
    return client_pool.connect_with_handler(server->address(), std::make_shared<Scripted>(never),
                                            patient);
  };
  EXPECT_EQ(text_of(new_client().peer_data()), "usual");
  patient.endpoint.private_data = bytes_of_text("mine");
  EXPECT_EQ(text_of(new_client().peer_data()), "mine");
  EXPECT_TRUE(failed_with(connect_as(1), Errc::kBusy, "come back later"));
  EXPECT_TRUE(failed_with(connect_as(2), Errc::kRefused, "see its log"));
  EXPECT_TRUE(failed_with(connect_as(3), Errc::kRefused, "see its log"));
  EXPECT_EQ(endings.size(), 0U);

  EXPECT_TRUE(failed_with(server_pool->serve(place(), {}), Errc::kInvalidArgument, "on_request"));
  EXPECT_TRUE(
      failed_with(server_pool->serve(place(), {on_request, {.depth = 0}}), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(client_pool.connect_with_handler(server->address(), nullptr),
                          Errc::kInvalidArgument, "null"));
}

TEST_P(Handlers, payloads_up_to_the_fetch_limit_come_whole_and_in_order) {
  serve({.message = echo});
  client = new_client();
  const std::vector<std::size_t> sizes{kOfferedBytes, 0, 1, std::size_t{1} << 20, 4096};
  for (const std::size_t size : sizes) {
    const auto data = test::random_bytes(size, size);
    ASSERT_OK(client->send_active_copy(bytes_of_text("odd"), slice_of(data)));
  }
  for (const std::size_t size : sizes) {
    const PoolMessage answer = answers.take();
    EXPECT_EQ(text_of(answer.header()), "odd");
    EXPECT_TRUE(answer.has_payload());
    EXPECT_TRUE(same_bytes(answer.payload(), test::random_bytes(size, size)));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(answer.payload().data()) % 8, 0U);
  }
  EXPECT_EQ(client->send_active_copy(std::vector<std::byte>(kMaxHeaderBytes + 1)),
            Errc::kInvalidArgument);
  EXPECT_EQ(client->send_active_copy({}, Slice(nullptr, 1)), Errc::kInvalidArgument);
}

TEST_P(Handlers, a_handler_waits_for_a_larger_payload_for_a_read_and_for_its_answer) {
  const Region ours = must(client_domain.allocate(kOfferedBytes, Access::kRead));
  const auto data = test::random_bytes(kOfferedBytes, 1);
  std::ranges::copy(data, ours.data());
  const auto work = [&](const SharedEndpoint& peer, PoolMessage& message) {
    EXPECT_FALSE(message.has_payload());
    const Region room = must(server_domain.allocate(2 * message.payload_bytes()));
    const Slice second = room.slice(kOfferedBytes, kOfferedBytes);
    EXPECT_EQ(message.accept(room.slice(0, 1)).wait().status, Errc::kInvalidArgument);
    EXPECT_EQ(message.accept(room.slice()).wait().size_bytes, kOfferedBytes);
    EXPECT_EQ(message.accept(room.slice()).wait().status, Errc::kInvalidArgument);
    EXPECT_OK(peer.read(second, ours.remote(), 0).wait().status);
    EXPECT_FALSE(peer.receive(second).wait_for(1ms));
    EXPECT_OK(peer.send_active(message.header(), room.slice()).wait().status);
  };
  const auto on_request = [&](const Request&) {
    auto handler = std::make_shared<Scripted>(Script{.message = work});
    handler->fetch_limit_bytes = 0;
    return handler;
  };
  server = must(server_pool->serve(place(), {on_request}));
  client = new_client();
  Pending direct = client->send_active(bytes_of_text("1"), ours.slice());
  Pending copied = client->send_active(bytes_of_text("2"), slice_of(data));
  for (const char* name : {"1", "2"}) {
    const PoolMessage answer = answers.take();
    EXPECT_EQ(text_of(answer.header()), name);
    EXPECT_TRUE(same_bytes(answer.payload().first(kOfferedBytes), data));
    EXPECT_TRUE(same_bytes(answer.payload().last(kOfferedBytes), data));
  }
  EXPECT_OK(direct.wait().status);
  EXPECT_OK(copied.wait().status);
  server.reset();
}

TEST_P(Handlers, another_thread_accepts_declines_and_answers_kept_messages) {
  const auto on_request = [&](const Request&) {
    auto handler = std::make_shared<Scripted>(Script{.message = keep_in(kept)});
    handler->fetch_limit_bytes = 0;
    return handler;
  };
  server = must(server_pool->serve(place(), {on_request}));
  client = new_client();
  const auto data = test::random_bytes(kOfferedBytes, 2);
  std::vector<std::byte> buffer(data.size());
  {
    Pending taken = client->send_active({}, slice_of(data));
    Pending declined = client->send_active({}, slice_of(data));
    PoolMessage message = kept.take();
    EXPECT_FALSE(taken.wait_for(0s));
    EXPECT_OK(message.accept(std::span(buffer)).wait().status);
    EXPECT_TRUE(same_bytes(buffer, data));
    EXPECT_OK(taken.wait().status);
    EXPECT_OK(message.endpoint().send_active_copy(bytes_of_text("done")));
    EXPECT_EQ(next_answer(), "done");
    kept.take();
    EXPECT_OK(declined.wait().status);
  }

  // Both outlive the connection, the server and the pool.
  ASSERT_OK(client->send_active_copy({}, {"small", 5}));
  ASSERT_OK(client->send_active_copy({}, slice_of(data)));
  PoolMessage small = kept.take();
  PoolMessage large = kept.take();
  client->abort();
  stop();
  server_pool.reset();
  EXPECT_EQ(small.accept(std::span(buffer)).wait().size_bytes, 5U);
  EXPECT_EQ(text_of(Bytes(buffer).first(5)), "small");
  EXPECT_EQ(large.accept(std::span(buffer)).wait().status, Errc::kDisconnected);
  EXPECT_EQ(large.endpoint().send_active_copy({}), Errc::kDisconnected);
}

TEST_P(Handlers, immediates_come_in_order_with_messages_and_after_their_data) {
  const Region inbox = must(server_domain.allocate(8, Access::kWrite));
  const Region own = must(client_domain.allocate(8));
  std::memcpy(own.data(), "abcdefgh", 8);
  serve({.message = [&](const auto&, PoolMessage&) { notes.put("message"); },
         .immediate =
             [&](std::uint32_t start, std::size_t size_bytes) {
               notes.put(std::string(text_of(bytes_in(inbox).subspan(start, size_bytes))));
             }});
  client = new_client();
  EXPECT_OK(client->write_with_immediate(own.slice(0, 3), inbox.remote(), 0, 0).wait().status);
  say("");
  EXPECT_OK(client->write_with_immediate(own.slice(3, 5), inbox.remote(), 3, 3).wait().status);
  for (const char* expected : {"abc", "message", "defgh"}) EXPECT_EQ(notes.take(), expected);
  stop();
}

TEST_P(Handlers, kept_messages_pause_their_sender_until_they_are_dropped) {
  const Region inbox = must(server_domain.allocate(8, Access::kWrite));
  const Region own = must(client_domain.allocate(8));
  serve({.message = keep_in(kept), .immediate = [&](auto, auto) { notes.put("immediate"); }},
        {.unexpected_bytes = 16 * 1024});
  client = new_client();
  const std::vector<std::byte> data(4000);
  // The answer to a flush comes after the pause.
  const auto fill = [&] {
    for (int sent = 0; sent < 4; ++sent) ASSERT_OK(client->send_active_copy({}, slice_of(data)));
    ASSERT_OK(client->flush().wait().status);
    ASSERT_TRUE(test::eventually([&] { return kept.size() == 4; }));
  };
  const auto expect_held_back = [&](Pending&& call) {
    EXPECT_FALSE(call.wait_for(20ms));
    for (int dropped = 0; dropped < 4; ++dropped) kept.take();
    EXPECT_OK(call.wait().status);
  };
  fill();
  expect_held_back(client->write_with_immediate(own.slice(), inbox.remote(), 0, 0));
  EXPECT_EQ(notes.take(), "immediate");
  client = new_client();
  fill();
  expect_held_back(client->send_active(bytes_of_text("last")));
  EXPECT_EQ(text_of(kept.take().header()), "last");
}

TEST_P(Handlers, the_pool_fetches_no_further_payload_while_one_over_the_limit_is_kept) {
  serve({.message = keep_in(kept)}, {.unexpected_bytes = kOfferedBytes - 1});
  client = new_client();
  const std::vector<std::byte> data(kOfferedBytes);
  Pending first = client->send_active({}, slice_of(data));
  Pending second = client->send_active({}, slice_of(data));
  EXPECT_OK(first.wait().status);
  EXPECT_FALSE(second.wait_for(20ms));
  EXPECT_TRUE(kept.take().has_payload());
  EXPECT_OK(second.wait().status);
  EXPECT_TRUE(kept.take().has_payload());
}

TEST_P(Handlers, a_client_that_takes_no_answers_holds_up_only_its_own_requests) {
  server_pool = must(WorkerPool::create(server_domain));
  const std::vector<std::byte> huge(kMaxUnsentCopyBytes);
  Channel<SharedEndpoint> peers;
  serve({.connected = [&](const SharedEndpoint& peer) { peers.put(peer.share()); },
         .message =
             [&](const SharedEndpoint& peer, PoolMessage& message) {
               if (text_of(message.header()) == "huge") {
                 EXPECT_OK(peer.send_active_copy({}, slice_of(huge)));
               }
               echo(peer, message);
             }});
  client = new_client();
  const SharedEndpoint to_client = peers.take();
  say("huge");
  say("held");
  std::optional<PoolMessage> untaken = answers.take();
  EXPECT_EQ(next_answer(), "huge");
  EXPECT_OK(client->flush().wait().status);
  EXPECT_EQ(to_client.send_active_copy({}), Errc::kQueueFull);

  const SharedEndpoint other = new_client();
  EXPECT_OK(other.send_active_copy(bytes_of_text("other")));
  EXPECT_EQ(next_answer(), "other");
  untaken.reset();
  EXPECT_EQ(next_answer(), "held");
  stop();
}

FABRIC_SUITE(Handlers);

}  // namespace
}  // namespace farblock::fabric
