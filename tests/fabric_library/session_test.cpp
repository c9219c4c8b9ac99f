// ServerSession and ClientSession.
#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>

#include "farblock/fabric_session.h"
#include "library_test.h"

namespace farblock::fabric {
namespace {

using test::eventually;
using test::failed_with;
using test::must;
using Log = std::vector<std::string>;

class Sessions : public LibraryTest {
 protected:
  void listen(const EndpointOptions& endpoint = {}, const SessionOptions& options = {}) {
    server = must(ServerSession::listen(server_domain, place(), endpoint, options));
  }
  void offer(const Region& region) {
    const RemoteRegion::Descriptor descriptor = region.remote().serialize();
    listen({.private_data = descriptor});
  }
  void connect(std::uint64_t client_id = 0) {
    patient.client_id = client_id;
    must(client.connect(server->address(), patient));
  }
  void finish_server() {
    server->close();
    must(server->join());
  }

  Region memory = must(server_domain.allocate(4096, Access::kReadWrite));
  Region buffer = must(client_domain.allocate(4096));
  std::optional<ServerSession> server;
  ClientSession client = must(ClientSession::create(client_domain));
};

std::function<void(const Event&)> noting(Log& log, const char* name) {
  return [&log, name](const Event& event) {
    log.push_back(fmt::format("{} context {} size {} tag {} immediate {}", name, event.context,
                              event.size_bytes, event.tag, event.immediate));
  };
}

TEST_P(Sessions, a_workers_receive_whose_region_is_destroyed_is_cancelled_and_logged) {
  std::string lines;
  const Node node(must(Domain::open(GetParam(), {.log = [&](LogLevel level, std::string_view line) {
                                      if (level == LogLevel::kError) lines += line;
                                    }})));
  std::array<std::byte, 8> own{};
  EXPECT_OK(node.worker->receive_tagged(0, 0, must(node.domain.register_memory(own)).slice(), 3));
  EXPECT_EQ(node.worker->cancel_receive(3), Errc::kNotFound);
  EXPECT_NE(lines.find("cancelled 1 of a worker's receives"), std::string::npos) << lines;
}

TEST_P(Sessions, handlers_that_throw_lose_nothing_and_the_session_runs_again) {
  constexpr std::uint64_t kCount = 5;
  listen();
  server->handlers().after_connect = [](Endpoint& channel) {
    for (std::uint64_t i = 0; i < kCount; ++i) EXPECT_OK(channel.send_active({}));
  };
  must(server->start());
  std::uint64_t messages = 0;
  std::uint64_t flushes = 0;
  std::uint64_t tasks = 0;
  const auto count_and_throw = [&](std::uint64_t& counter) {
    ++counter;
    if (messages + flushes + tasks == 3 * kCount) client.close();
    throw std::runtime_error("from a handler");
  };
  client.handlers().after_connect = [&](Endpoint& channel) {
    for (std::uint64_t i = 0; i < kCount; ++i) {
      EXPECT_OK(channel.flush());
      client.post([&] { count_and_throw(tasks); });
    }
  };
  client.handlers().active_message = [&](Endpoint&, Message&) { count_and_throw(messages); };
  client.handlers().flush_done = [&](const Event&) { count_and_throw(flushes); };
  connect();
  int caught = 0;
  for (bool ended = false; !ended;) {
    try {
      EXPECT_TRUE(client.run());
      ended = true;
    } catch (const std::runtime_error&) {
      ++caught;
    }
  }
  EXPECT_GT(caught, 0);
  EXPECT_EQ(messages, kCount);
  EXPECT_EQ(flushes, kCount);
  EXPECT_EQ(tasks, kCount);
  finish_server();
}

TEST_P(Sessions, a_server_with_keys_sees_only_their_holders_and_by_name) {
  KeyRing keys;
  ASSERT_OK(keys.replace({{"alice", key_number(1)}}));
  listen({}, {.keys = keys});
  Log names;
  server->handlers().before_connect = [&](Handshake& handshake) -> Result<> {
    names.emplace_back(handshake.key_name);
    return {};
  };
  ASSERT_OK(server->start());
  client.handlers().after_connect = [](Endpoint& channel) { channel.close(); };
  patient.key = key_number(1);
  connect();
  EXPECT_OK(client.run());
  patient.key = key_number(2);
  connect();
  EXPECT_TRUE(failed_with(client.run(), Errc::kAccessDenied));
  finish_server();
  EXPECT_EQ(names, Log{"alice"});
}

TEST_P(Sessions, each_has_its_own_id_and_describes_itself_to_any_thread) {
  listen({}, {.name = "new\nline"});
  EXPECT_NE(server->id(), 0U);
  EXPECT_NE(server->id(), client.id());
  const std::string start = fmt::format("server session {} '{}' on {}, ", server->id(),
                                        printable("new\nline"), server->address());
  EXPECT_EQ(server->description(), start + "0 channels");
  ASSERT_OK(server->start());
  connect();
  ASSERT_OK(client.start());
  EXPECT_TRUE(eventually([&] { return server->description().starts_with(start + "1 channel: "); }));
  EXPECT_TRUE(client.description().starts_with(fmt::format("client session {} on", client.id())));
  finish_server();
  EXPECT_OK(client.join());
  EXPECT_EQ(server->description(), start + "0 channels");
}

TEST_P(Sessions, a_child_of_fork_cannot_run_one_and_can_destroy_it) {
  listen();
  ASSERT_OK(server->start());
  EXPECT_TRUE(holds_in_a_child([&] {
    const bool refused = failed_with(client.run(), Errc::kDisconnected, "fork()") &&
                         !client.connect(server->address()) && !server->join();
    server.reset();
    return refused;
  }));
  client.handlers().after_connect = [](Endpoint& channel) { channel.close(); };
  connect();
  EXPECT_OK(client.run());
  finish_server();
}

TEST_P(Sessions, each_event_reaches_its_own_handler_with_its_details) {
  offer(memory);
  Log served;
  SessionHandlers& serving = server->handlers();
  serving.after_connect = [&](Endpoint& channel) {
    EXPECT_OK(channel.receive_tagged(0, 0, memory.slice(1024, 100), 70));
    EXPECT_OK(channel.receive(memory.slice(2048, 2), 71));
  };
  serving.message_received = noting(served, "received");
  serving.immediate_received = noting(served, "immediate");
  serving.operation_failed = noting(served, "failed");
  serving.active_message = [&](Endpoint&, Message& message) {
    EXPECT_OK(message.accept(memory.slice(3072, 100), 72));
  };
  ASSERT_OK(server->start());

  Log log;
  SessionHandlers& on = client.handlers();
  on.after_connect = [&](Endpoint& channel) {
    const RemoteRegion remote = must(RemoteRegion::parse(channel.peer_data()));
    EXPECT_OK(channel.send_tagged(9, buffer.slice(0, 10), {1}));
    EXPECT_OK(channel.send(buffer.slice(0, 3), {.silent = true}));
    EXPECT_OK(channel.send_active({}, buffer.slice(0, 4), {.silent = true}));
    EXPECT_OK(channel.write_with_immediate(buffer.slice(0, 20), remote, 0, 77, {2}));
    EXPECT_OK(channel.atomic_write(5, remote, 64, {3}));
    EXPECT_OK(channel.read(buffer.slice(100, 30), remote, 0, {4}));
    EXPECT_OK(channel.flush({5}));
    channel.close();
  };
  on.send_done = noting(log, "send");
  on.write_done = noting(log, "write");
  on.read_done = noting(log, "read");
  on.flush_done = noting(log, "flush");
  on.disconnected = [&](Endpoint&) { log.emplace_back("disconnected"); };
  connect();
  ASSERT_OK(client.run());
  finish_server();

  EXPECT_EQ(
      log,
      (Log{"send context 1 size 10 tag 0 immediate 0", "write context 2 size 20 tag 0 immediate 0",
           "write context 3 size 8 tag 0 immediate 0", "read context 4 size 30 tag 0 immediate 0",
           "flush context 5 size 0 tag 0 immediate 0", "disconnected"}));
  EXPECT_EQ(served, (Log{"received context 70 size 10 tag 9 immediate 0",
                         "failed context 71 size 3 tag 0 immediate 0",
                         "received context 72 size 4 tag 0 immediate 0",
                         "immediate context 0 size 20 tag 0 immediate 77"}));
}

TEST_P(Sessions, established_comes_once_with_all_channels_when_the_last_peer_is_in) {
  listen({}, {.peers = 3});
  std::atomic<int> connected = 0;
  std::vector<std::uint64_t> served;
  server->handlers().after_connect = [&](Endpoint&) { ++connected; };
  server->handlers().established = [&](std::span<Endpoint* const> channels) {
    EXPECT_EQ(connected, 3);
    for (const Endpoint* channel : channels) served.push_back(channel->client_id());
  };
  ASSERT_OK(server->start());

  client = must(ClientSession::create(client_domain, {.peers = 3}));
  std::vector<std::uint64_t> begun;
  client.handlers().established = [&](std::span<Endpoint* const> channels) {
    for (const Endpoint* channel : channels) begun.push_back(channel->client_id());
    connect(4);
  };
  client.handlers().after_connect = [&](Endpoint& channel) {
    if (channel.client_id() == 4) client.close();
  };
  for (const int id : {1, 2, 3}) connect(id);
  ASSERT_OK(client.run());
  finish_server();

  EXPECT_EQ(begun, (std::vector<std::uint64_t>{1, 2, 3}));
  std::sort(served.begin(), served.end());
  EXPECT_EQ(served, begun);
  EXPECT_EQ(connected, 4);
}

TEST_P(Sessions, hooks_choose_the_private_data_and_can_refuse) {
  listen();
  server->handlers().before_connect = [](Handshake& handshake) -> Result<> {
    if (handshake.client_id == 2) return fail(Errc::kAccessDenied, "not you");
    handshake.private_data.assign(handshake.peer_data.rbegin(), handshake.peer_data.rend());
    if (handshake.client_id == 3) handshake.private_data.resize(kMaxPrivateDataBytes + 1);
    return {};
  };
  ASSERT_OK(server->start());
  client.handlers().before_connect = [](Handshake& handshake) -> Result<> {
    if (handshake.client_id == 4) return fail(Errc::kBusy, "not now");
    const Bytes text = bytes_of_text("stressed");
    handshake.private_data.assign(text.begin(), text.end());
    return {};
  };
  std::string answer;
  client.handlers().after_connect = [&](Endpoint& channel) {
    answer = text_of(channel.peer_data());
    channel.close();
  };

  connect(1);
  EXPECT_OK(client.run());
  EXPECT_EQ(answer, "desserts");
  connect(2);
  EXPECT_TRUE(failed_with(client.run(), Errc::kAccessDenied, "not you"));
  connect(3);
  EXPECT_TRUE(failed_with(client.run(), Errc::kInvalidArgument, "private data"));
  EXPECT_TRUE(failed_with(client.connect(server->address(), {.client_id = 4}), Errc::kBusy));
}

TEST_P(Sessions, its_own_thread_serves_reads_writes_and_flushes_while_the_owner_does_nothing) {
  // The heap, which the owner has to serve even on shm.
  std::vector<std::byte> heap = test::random_bytes(2048, 1);
  const std::vector<std::byte> before = heap;
  memory = must(server_domain.register_memory(heap, {.access = Access::kReadWrite}));
  offer(memory);
  ASSERT_OK(server->start());
  client.handlers().after_connect = [&](Endpoint& channel) {
    const RemoteRegion remote = must(RemoteRegion::parse(channel.peer_data()));
    EXPECT_OK(channel.read(buffer.slice(0, 1024), remote, 0));
    EXPECT_OK(channel.write(buffer.slice(0, 1024), remote, 1024, {.fence = true}));
    EXPECT_OK(channel.flush());
  };
  client.handlers().flush_done = [&](const Event& event) { event.channel.close(); };
  connect();
  ASSERT_OK(client.run());
  finish_server();
  EXPECT_TRUE(same_bytes(std::span(heap).last(1024), std::span(before).first(1024)));
  EXPECT_OK(memory.withdraw());
}

TEST_P(Sessions, a_failing_peer_ends_only_its_own_channel) {
  offer(memory);
  std::atomic<std::uint64_t> failed = 0;
  std::atomic<std::size_t> left = 99;
  server->handlers().error = [&](Endpoint& channel, const Error&) { failed = channel.client_id(); };
  server->handlers().disconnected = [&](Endpoint&) { left = server->channels().size(); };
  ASSERT_OK(server->start());

  client = must(ClientSession::create(client_domain, {.peers = 2}));
  client.handlers().established = [](std::span<Endpoint* const> both) { both[0]->abort(); };
  client.handlers().disconnected = [&](Endpoint&) { client.stop(); };
  connect(1);
  connect(2);
  ASSERT_OK(client.run());
  ASSERT_TRUE(eventually([&] {
    client.worker().poll();
    return left == 1;
  }));
  EXPECT_EQ(failed, 1);

  ASSERT_EQ(client.channels().size(), 1);
  bool flushed = false;
  client.handlers().flush_done = [&](const Event& event) {
    flushed = event.channel.client_id() == 2;
    client.stop();
  };
  ASSERT_OK(client.channels().front()->flush());
  ASSERT_OK(client.run());
  EXPECT_TRUE(flushed);
  server->close();
  EXPECT_OK(client.run());
  EXPECT_OK(server->join());
}

TEST_P(Sessions, another_thread_can_post_to_a_sleeping_session_stop_it_and_start_it_again) {
  listen();
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(server->start());
    EXPECT_TRUE(failed_with(server->start(), Errc::kBusy));
    EXPECT_TRUE(failed_with(server->run(), Errc::kBusy));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::promise<std::thread::id> ran;
    server->post([&] { ran.set_value(std::this_thread::get_id()); });
    EXPECT_NE(ran.get_future().get(), std::this_thread::get_id());
    server->stop();
    EXPECT_OK(server->join());
  }
  EXPECT_TRUE(failed_with(server->join(), Errc::kInvalidArgument));
  server->stop();
  EXPECT_OK(server->run()) << "a stop that came early was lost";
}

// It takes a sanitizer to see this one fail.
TEST_P(Sessions, it_may_be_destroyed_as_soon_as_another_threads_stop_has_ended_its_run) {
  for (std::size_t round = 0; round < scaled(20); ++round) {
    listen();
    const std::jthread stopper([session = &*server] { session->stop(); });
    EXPECT_OK(server->run());
    server.reset();
  }
}

TEST_P(Sessions, a_client_can_connect_again_from_its_last_handler) {
  listen();
  ASSERT_OK(server->start());
  int connections = 0;
  client.handlers().after_connect = [&](Endpoint& channel) { channel.close(); };
  client.handlers().disconnected = [&](Endpoint&) {
    if (++connections < 3) connect();
  };
  connect();
  EXPECT_OK(client.run());
  EXPECT_EQ(connections, 3);
}

TEST_P(Sessions, wrong_options_are_refused) {
  EXPECT_TRUE(failed_with(ClientSession::create(client_domain, {.peers = 0}),
                          Errc::kInvalidArgument, "peers"));
  EXPECT_TRUE(
      failed_with(ClientSession::create(client_domain, {.cpu = 100000}), Errc::kInvalidArgument));
  EXPECT_TRUE(
      failed_with(ServerSession::listen(server_domain, "nonsense"), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(client.connect("nonsense"), Errc::kInvalidArgument));
  EXPECT_OK(client.run()) << "with no channel there is nothing to wait for";
}

FABRIC_SUITE(Sessions);

}  // namespace
}  // namespace farblock::fabric
