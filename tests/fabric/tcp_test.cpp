// What only tcp has: addresses, and a byte stream that is cut anywhere or is not ours at all.
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#include <thread>

#include "fabric/core/zero_copy_send.h"
#include "fabric/fixture.h"
#include "fabric/providers/tcp/wire.h"
#include "net/stream.h"

namespace farblock::fabric {
namespace {

using test::failed_with;
using test::must;

std::vector<std::string> only_tcp() {
  std::vector<std::string> addresses = listen_addresses();
  std::erase_if(addresses,
                [](const std::string& text) { return text != "tcp://127.0.0.1:0" || usual_key(); });
  return addresses;
}

void put(net::Stream& stream, Bytes bytes) {
  iovec piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
  ASSERT_EQ(stream.send({&piece, 1}).size_bytes, bytes.size());
}

net::IoResult get(net::Stream& stream, std::span<std::byte> buffer) {
  iovec piece{buffer.data(), buffer.size()};
  return stream.receive({&piece, 1});
}

class Tcp : public FabricTest {
 protected:
  /// A bare connection to the listener.
  net::Stream dial() {
    const std::string& address = listener->address();
    const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
    return must(net::Stream::connect(must(os::parse_ip("127.0.0.1", port)), {}));
  }

  /// The other end of a connection that `near` makes.
  net::Stream intercept(Recorder& near) {
    const auto bare = must(net::listen_on(must(os::parse_ip("127.0.0.1", 0))));
    near.endpoint = must(client_node->worker->connect("tcp://" + bare.address.to_string(), near));
    os::wait_readable(bare.socket.get(), std::chrono::seconds(30));
    return must(net::Stream::adopt(must(os::accept_connection(bare.socket.get()))));
  }

  bool hangs_up(net::Stream& stream) {
    std::array<std::byte, 256> buffer;
    return run_until([&] { return get(stream, buffer).error != 0; });
  }
};
FABRIC_SUITE_ON(Tcp, only_tcp());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Tcp);

TEST_P(Tcp, the_source_address_is_used_and_a_wrong_one_is_explained) {
  start_connect(client, {.source = "127.0.0.2"});
  EXPECT_TRUE(next_request().peer_address().starts_with("127.0.0.2:"));
  EXPECT_TRUE(fails_with(client, Errc::kRefused));
  Recorder mixed;
  start_connect(mixed, {.source = "::1"});
  EXPECT_TRUE(fails_with(mixed, Errc::kInvalidArgument, "same IP version"));
}

TEST_P(Tcp, both_ends_know_their_local_address_and_a_client_can_choose_its_port) {
  const std::string source =
      server_node->listen("tcp://127.0.0.2:0", {.on_request = [](Request) {}}).address().substr(6);
  start_connect(client, {.source = source});
  Request request = next_request();
  EXPECT_EQ(request.peer_address(), source);
  EXPECT_EQ("tcp://" + request.local_address(), listener->address());
  must(request.accept(server));
  ASSERT_TRUE(run_until([&] { return client.connected && server.connected; }));
  EXPECT_EQ(client->local_address(), source);
  EXPECT_EQ(server->local_address(), request.local_address());
  for (const char* wrong : {"localhost", "127.0.0.1:65536", "127.0.0.1:"}) {
    EXPECT_TRUE(
        failed_with(client_node->worker->connect(listener->address(), client, {.source = wrong}),
                    Errc::kInvalidArgument, "source"));
  }
}

TEST_P(Tcp, a_port_in_use_is_explained_and_is_free_as_soon_as_its_server_is_gone) {
  connect();
  const std::string address = listener->address();
  const ListenOptions options{.on_request = [](Request) {}};
  EXPECT_TRUE(failed_with(client_node->worker->listen(address, options), Errc::kBusy,
                          "choose another port"));
  server->abort();
  ASSERT_TRUE(run_until([&] { return client.closed && server.closed; }));
  listener.reset();
  EXPECT_EQ(server_node->listen(address, options).address(), address);
}

TEST_P(Tcp, a_listener_with_no_place_takes_the_domains_own_address_or_loopback) {
  const ListenOptions options{.on_request = [](Request) {}};
  for (const auto& [near, expected] :
       {std::pair{"tcp", "tcp://127.0.0.1:"}, {"tcp://127.0.0.3:9", "tcp://127.0.0.3:"}}) {
    const Node node(near);
    const std::string address = node.listen("tcp", options).address();
    EXPECT_TRUE(address.starts_with(expected)) << address;
  }
}

TEST_P(Tcp, a_wildcard_listener_names_a_real_address) {
  // A network namespace belongs to a thread. This one has no interface but a loopback.
  bool isolated = false;
  std::jthread([&] {
    isolated = unshare(CLONE_NEWNET) == 0;
    if (!isolated) return;
    const Node node("tcp");
    const ListenOptions options{.on_request = [](Request) {}};
    EXPECT_EQ(node.listen("tcp://0.0.0.0:7420", options).address(), "tcp://127.0.0.1:7420");
  }).join();
  if (!isolated) GTEST_SKIP() << "network namespaces are forbidden here";
}

TEST_P(Tcp, a_server_of_another_protocol_or_version_is_named_as_such) {
  for (const auto& [greeting, words] : {std::pair{"SSH-2.0-OpenSSH_9.2\r\n", "'SSH-2.0"},
                                        {"\x01", "another protocol"},
                                        {"farblock/2\r\n", "version"}}) {
    Recorder near;
    net::Stream stream = intercept(near);
    put(stream, bytes_of_text(greeting));
    EXPECT_TRUE(fails_with(near, Errc::kProtocol, words));
  }
}

TEST_P(Tcp, junk_ends_only_that_connection) {
  connect();
  for (const tcp::FramePrefix prefix : {tcp::FramePrefix{kMaxFrameHeadBytes + 1, 0},
                                        {8, 0xffffffff},
                                        {8, tcp::kFramePayloadBytes + 1},
                                        {0, 0},
                                        {48, 100}}) {
    net::Stream stream = dial();
    put(stream, bytes_of_text(tcp::kGreeting));
    put(stream, bytes_of(prefix));
    put(stream, test::random_bytes(1000, prefix.payload_bytes));
    EXPECT_TRUE(hangs_up(stream));
  }
  net::Stream browser = dial();
  put(browser, bytes_of_text("GET / HTTP/1.1\r\n\r\n"));
  EXPECT_TRUE(hangs_up(browser));
  EXPECT_TRUE(requests.empty());
  EXPECT_TRUE(completes(client, client->flush()));
}

TEST_P(Tcp, a_malformed_batch_is_named_and_ends_the_connection) {
  using Prefixes = std::vector<tcp::FramePrefix>;
  for (const auto& [prefixes, words] :
       {std::pair{Prefixes{{tcp::kBatchMarker, tcp::kMaxBatchHeadBytes + 1}}, "too large"},
        {{{tcp::kBatchMarker, 4}, {}}, "ends inside a head"},
        {{{tcp::kBatchMarker, 16}, {9, 0}, {}, {}}, "ends inside a head"},
        {{{tcp::kBatchMarker, 16}, {tcp::kBatchMarker, 8}, {}}, "too large"},
        {{{tcp::kBatchMarker, 16}, {8, tcp::kPlacedPayloadBytes + 1}, {}}, "too large"}}) {
    Recorder near;
    net::Stream stream = intercept(near);
    put(stream, bytes_of_text(tcp::kGreeting));
    put(stream, std::as_bytes(std::span(prefixes)));
    EXPECT_TRUE(fails_with(near, Errc::kProtocol, words));
  }
}

TEST_P(Tcp, a_peer_that_says_nothing_is_dropped_at_the_deadline) {
  listen({.timeout = std::chrono::milliseconds(100)});
  net::Stream stream = dial();
  EXPECT_TRUE(hangs_up(stream));
}

TEST_P(Tcp, frames_and_batches_survive_being_cut_anywhere) {
  const Region source = client_node->noise(70'000);
  const Region spliced = client_node->noise(kMiB);
  allow_zero_copy_send(spliced);
  const Region copy = client_node->zeros(70'000);
  const Region owned = server_node->zeros(70'000, Access::kReadWrite);
  net::Stream near = intercept(client);
  net::Stream far = dial();
  std::size_t most_bytes = 1;
  const auto relay_until = [&](const std::function<bool()>& done) {
    return run_until([&] {
      std::vector<std::byte> buffer(most_bytes);
      for (const auto& [from, to] : {std::pair{&near, &far}, {&far, &near}}) {
        const std::size_t size = get(*from, buffer).size_bytes;
        if (size != 0) put(*to, Bytes(buffer).first(size));
      }
      return done();
    });
  };
  ASSERT_TRUE(relay_until([&] { return !requests.empty(); }));
  accept(server);
  for (const std::size_t size : {1U, 7U, 30U, 1001U}) {
    most_bytes = size;
    const Slice part = source.slice(size, size * 68);
    ASSERT_OK(client->send_active(bytes_in(source).first(size % 256), source.slice(0, size * 60)));
    ASSERT_OK(client->write(part, owned.remote(), 0));
    ASSERT_OK(client->read(copy.slice(0, part.size_bytes), owned.remote(), 0));
    ASSERT_TRUE(relay_until([&] { return client.completions.size() == 3; }));
    client.completions.clear();
    EXPECT_TRUE(same_bytes(bytes_in(copy).first(part.size_bytes), {part.data, part.size_bytes}));
    EXPECT_TRUE(same_bytes(server.messages.back().header, bytes_in(source).first(size % 256)));
    EXPECT_TRUE(same_bytes(server.messages.back().payload, bytes_in(source).first(size * 60)));

    constexpr std::size_t kFrames = 3;
    for (std::size_t at = 0; at < kFrames * 2000; at += 2000) {
      ASSERT_OK(client->write(spliced.slice(size + at, 2000), owned.remote(), at));
      ASSERT_OK(client->send_active(bytes_in(spliced).subspan(at, 9), {}, {.silent = true}));
    }
    ASSERT_OK(client->flush());
    ASSERT_TRUE(relay_until([&] { return client.completions.size() == kFrames + 1; }));
    client.completions.clear();
    EXPECT_TRUE(same_bytes(bytes_in(owned).first(kFrames * 2000),
                           bytes_in(spliced).subspan(size, kFrames * 2000)));
    EXPECT_TRUE(same_bytes(server.messages.back().header, bytes_in(spliced).subspan(4000, 9)));
  }
}

TEST_P(Tcp, frames_that_came_before_a_reset_are_delivered_though_a_send_fails_first) {
  connect();
  ASSERT_OK(server->send_active({}));
  server_node->worker->submit();  // Unread, it turns the client's close into a reset.
  ASSERT_OK(client->send_active(bytes_of_text("last words")));
  polled = {server_node->worker.get()};
  client_node.reset();
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK(server->send_active({}));
    server_node->worker->submit();
  }
  EXPECT_TRUE(fails_with(server, Errc::kDisconnected));
  ASSERT_EQ(server.messages.size(), 1U);
  EXPECT_EQ(text_of(server.messages[0].header), "last words");
}

TEST_P(Tcp, large_payloads_are_hardly_copied) {
  const Region source = client_node->noise(8 * kMiB);
  const Region owned = server_node->zeros(8 * kMiB, Access::kWrite);
  connect();
  ASSERT_OK(client->write(source.slice(), owned.remote(), 0, {.silent = true}));
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(same_bytes(bytes_in(owned), bytes_in(source)));
  EXPECT_LT(client_node->worker->counters().copied_bytes, kKiB);
  EXPECT_LT(server_node->worker->counters().copied_bytes, 300 * kKiB);
}

TEST_P(Tcp, a_regions_memory_goes_with_no_help_from_a_peer_that_has_used_it) {
  const Region copy = client_node->zeros(8);
  Region owned = server_node->zeros(kMiB, Access::kRead);
  std::byte* const page = owned.data();
  connect();
  ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
  polled = {server_node->worker.get()};
  owned = {};
  EXPECT_TRUE(run_until([&] { return msync(page, 1, MS_ASYNC) != 0; }, std::chrono::seconds(5)));
  polled.push_back(client_node->worker.get());
  settle();
  EXPECT_TRUE(completes(client, client->flush()));
}

// Writes of a page each, to two regions in turn, and a message behind each. A round is one packet.
class TcpPages : public Tcp {
 protected:
  static constexpr std::size_t kPageBytes = 4 * kKiB;
  static constexpr std::size_t kPages = 15;

  void SetUp() override {
    Tcp::SetUp();
    source = client_node->noise(kPages * kPageBytes);
    for (Region& region : owned) region = server_node->zeros(source.size_bytes(), Access::kWrite);
    connect();
    // The peer gets its keys, and the receiver learns to expect such rounds.
    for (int round = 0; round < 2; ++round) ASSERT_TRUE(completes(client, post_round()));
    for (const Region& region : owned) std::ranges::fill(bytes_in(region), std::byte{0});
    server.messages.clear();
  }

  /// Ends with a flush.
  Errc post_round(std::size_t fenced_page = kPages) {
    for (std::size_t page = 0; page < kPages; ++page) {
      EXPECT_OK(client->write(source.slice(page * kPageBytes, kPageBytes), owned[page % 2].remote(),
                              page * kPageBytes, {.silent = true, .fence = page == fenced_page}));
      EXPECT_OK(client->send_active(bytes_of(page), {}, {.silent = true}));
    }
    return client->flush();
  }

  bool has_landed(std::size_t page) {
    return same_bytes(bytes_in(owned[page % 2]).subspan(page * kPageBytes, kPageBytes),
                      bytes_in(source).subspan(page * kPageBytes, kPageBytes));
  }

  Region source;
  std::array<Region, 2> owned;
};
FABRIC_SUITE_ON(TcpPages, only_tcp());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(TcpPages);

TEST_P(TcpPages, are_received_in_place_and_before_their_messages) {
  const std::uint64_t copied_bytes = server_node->worker->counters().copied_bytes;
  server.after_message = [&](Message&) { EXPECT_TRUE(has_landed(server.messages.size() - 1)); };
  ASSERT_TRUE(completes(client, post_round()));
  EXPECT_EQ(server.messages.size(), kPages);
  EXPECT_LT(server_node->worker->counters().copied_bytes - copied_bytes, kPageBytes);
}

TEST_P(TcpPages, a_fenced_one_does_not_land_before_earlier_messages_are_handled) {
  constexpr std::size_t kFenced = 6;
  server.after_message = [&](Message&) {
    EXPECT_EQ(has_landed(kFenced), server.messages.size() > kFenced);
  };
  ASSERT_TRUE(completes(client, post_round(kFenced)));
  EXPECT_EQ(server.messages.size(), kPages);
}

TEST_P(TcpPages, none_lands_in_a_region_that_a_handler_has_withdrawn) {
  server.after_message = [&](Message&) {
    if (server.messages.size() != 1) return;
    EXPECT_OK(owned[1].withdraw());
    std::ranges::fill(bytes_in(owned[1]), std::byte{7});
  };
  ASSERT_OK(post_round());
  EXPECT_EQ(next(client).status, Errc::kAccessDenied);
  EXPECT_TRUE(all_are(bytes_in(owned[1]), 7));
  EXPECT_TRUE(has_landed(kPages - 1));
}

}  // namespace
}  // namespace farblock::fabric
