// Who gets in: keys, replays, and crowds of strangers.
#include <sys/resource.h>

#include <algorithm>

#include "fabric/bare_peer.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::must;

class Authentication : public GuardedTest {
 protected:
  void SetUp() override {
    getrlimit(RLIMIT_NOFILE, &descriptors_);
    limit_descriptors(descriptors_.rlim_max);
    GuardedTest::SetUp();
  }
  void TearDown() override {
    GuardedTest::TearDown();
    setrlimit(RLIMIT_NOFILE, &descriptors_);
  }

  void limit_descriptors(rlim_t count) const {
    const rlimit limit{count, descriptors_.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  }

  void expect_turned_away(Recorder& near, std::string_view words) {
    ASSERT_TRUE(run_all_until([&] { return near.closed && !turned_away.empty(); }));
    EXPECT_TRUE(fails_with(near, Errc::kAccessDenied, words));
    EXPECT_FALSE(near.connected);
    EXPECT_TRUE(requests.empty());
    EXPECT_EQ(std::exchange(turned_away, {}), std::vector{Errc::kAccessDenied});
  }

  /// Neither private data nor a descriptor.
  static bool gives_nothing_away(const BarePeer& listening) {
    return joined(listening.heard).find(kPrivateData) == std::string::npos &&
           std::ranges::all_of(listening.heard, [](const Packet& one) { return one.fds->empty(); });
  }

 private:
  rlimit descriptors_{};
};
FABRIC_SUITE(Authentication);

TEST_P(Authentication, the_right_key_gets_in_and_reaches_memory_both_ways) {
  EXPECT_EQ(authenticate(client, server, alice), "alice");
  EXPECT_EQ(client->key_name(), "");
  const Region ours = client_node->noise(100'000, Access::kRead);
  const Region theirs = server_node->zeros(100'000, Access::kWrite);
  const Region copy = server_node->zeros(100'000);
  ASSERT_OK(client->write(ours.slice(), theirs.remote(), 0, {.silent = true}));
  ASSERT_TRUE(completes(client, client->flush()));
  ASSERT_TRUE(completes(server, server->read(copy.slice(), ours.remote(), 0)));
  EXPECT_TRUE(same_bytes(bytes_in(theirs), bytes_in(ours)));
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(ours)));
  EXPECT_TRUE(turned_away.empty());
}

TEST_P(Authentication, a_client_with_no_key_is_told_that_it_needs_one) {
  start_connect(client, std::nullopt);
  expect_turned_away(client, "needs a key");
}

TEST_P(Authentication, a_wrong_key_is_refused_before_private_data_or_a_descriptor_has_left) {
  start_connect_through_relay(bob);
  expect_turned_away(client, "does not accept this key");
  EXPECT_TRUE(gives_nothing_away(*near_tap));
  EXPECT_TRUE(gives_nothing_away(*far_tap));
}

TEST_P(Authentication, a_client_with_a_key_never_settles_for_a_listener_with_none) {
  ring = KeyRing();
  guard();
  start_connect_through_relay(alice);
  expect_turned_away(client, "has no key");
  EXPECT_TRUE(gives_nothing_away(*near_tap));
}

TEST_P(Authentication, keys_are_replaced_while_listening_and_made_connections_stay) {
  const Key newer = key_number(3);
  std::array<Recorder, 8> ends;
  ASSERT_OK(ring.replace({{"alice", alice}, {"bob", bob}, {"alice", newer}}));
  EXPECT_EQ(authenticate(client, server, alice), "alice");
  EXPECT_EQ(authenticate(ends[0], ends[1], bob), "bob");
  EXPECT_EQ(authenticate(ends[2], ends[3], newer), "alice");

  ASSERT_OK(ring.replace({{"alice", newer}}));
  start_connect(ends[4], alice);
  expect_turned_away(ends[4], "does not accept");
  EXPECT_EQ(authenticate(ends[5], ends[6], newer), "alice");
  EXPECT_TRUE(completes(client, client->flush()));

  ASSERT_OK(ring.replace({}));
  start_connect(ends[7], std::nullopt);
  expect_turned_away(ends[7], "needs a key");
}

TEST_P(Authentication, a_listener_that_gets_its_first_key_asks_even_those_who_came_before) {
  ring = KeyRing();
  guard();
  start_connect_through_relay(std::nullopt);
  BarePeer* const held_back = std::exchange(near_tap, nullptr);
  const TimePoint until = os::now() + 100ms;  // For the listener to adopt the silent connection.
  run_all_until([&] { return os::now() > until; });
  ASSERT_OK(ring.replace({{"alice", alice}}));
  near_tap = held_back;
  expect_turned_away(client, "needs a key");
}

TEST_P(Authentication, a_replayed_handshake_fools_neither_end) {
  authenticate_through_relay(alice);
  ASSERT_FALSE(HasFailure());

  BarePeer& false_client = bare->dial(listener->address());
  false_client.unsent.assign(near_tap->heard.begin(), near_tap->heard.end());
  ASSERT_TRUE(run_all_until([&] { return !turned_away.empty() || !requests.empty(); }));
  ASSERT_TRUE(requests.empty());
  EXPECT_NE(turned_away.front(), Errc::kTimedOut);

  Recorder second;
  start_connect(second, alice, client->peer_address());
  ASSERT_TRUE(run_all_until([&] { return bare->callers.size() == 2; }));
  BarePeer& false_listener = *bare->callers.back();
  false_listener.unsent.assign(far_tap->heard.begin(), far_tap->heard.end());
  ASSERT_TRUE(run_all_until([&] { return second.closed; }));
  EXPECT_FALSE(second.connected);
  EXPECT_NE(second.error.value().code, Errc::kTimedOut);
  EXPECT_TRUE(gives_nothing_away(false_listener));
}

TEST_P(Authentication, a_false_listener_cannot_pass_by_echoing_the_client) {
  start_connect(client, alice, bare->listen());
  std::size_t echoed = 0;
  ASSERT_TRUE(run_all_until([&] {
    for (BarePeer* mirror : bare->callers) {
      while (echoed < mirror->heard.size()) mirror->unsent.push_back(mirror->heard[echoed++]);
    }
    return client.closed;
  }));
  EXPECT_FALSE(client.connected);
  EXPECT_NE(client.error.value().code, Errc::kTimedOut);
  EXPECT_TRUE(gives_nothing_away(*bare->callers.at(0)));
}

TEST_P(Authentication, a_key_opens_no_region_whose_rkey_is_wrong) {
  authenticate(client, server, alice);
  const Region source = client_node->noise(4096);
  const Region owned = server_node->zeros(4096, Access::kReadWrite);
  RemoteRegion guessed = owned.remote();
  guessed.key.secret ^= 1;
  ASSERT_OK(client->write(source.slice(), guessed, 0));
  EXPECT_TRUE(fails_with(client, Errc::kAccessDenied));
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
}

TEST_P(Authentication, a_reason_for_refusal_reaches_the_client_escaped) {
  start_connect(client, alice);
  next_request().reject("no\n\x1b[2Jforged line");
  EXPECT_TRUE(fails_with(client, Errc::kRefused, "no\\x0a\\x1b[2Jforged line"));
}

TEST_P(Authentication, a_silent_peer_is_dropped_at_the_deadline) {
  guard({.timeout = 200ms});
  const BarePeer& silent = bare->dial(listener->address());
  ASSERT_TRUE(run_all_until([&] { return silent.closed && !turned_away.empty(); }));
  EXPECT_EQ(turned_away, std::vector{Errc::kTimedOut});
}

TEST_P(Authentication, a_thousand_silent_connections_keep_no_real_client_out) {
  // Each connection to a UCX worker's address has a whole worker of its own.
  const std::size_t count = GetParam() == "ucx" ? 12 : scaled(1000, 12);
  const auto most = static_cast<std::uint32_t>(std::min<std::size_t>(count / 4, 64));
  guard({.max_unauthenticated = most});
  authenticate(client, server, alice);
  std::vector<const BarePeer*> silent;
  while (silent.size() < count) {
    // Connections that are made together arrive in any order, so the newest comes alone.
    const std::size_t together = std::clamp<std::size_t>(count - 1 - silent.size(), 1, most);
    for (std::size_t i = 0; i < together; ++i) silent.push_back(&bare->dial(listener->address()));
    ASSERT_TRUE(run_all_until([&] { return turned_away.size() == silent.size() - most; }));
    ASSERT_TRUE(completes(client, client->flush()));
  }
  Recorder near;
  Recorder far;
  EXPECT_EQ(authenticate(near, far, alice), "alice");
  const auto open = [&] { return std::ranges::count(silent, false, &BarePeer::closed); };
  EXPECT_TRUE(run_all_until([&] { return open() == most - 1; })) << open();
  EXPECT_TRUE(silent.front()->closed);
  EXPECT_FALSE(silent.back()->closed);
  EXPECT_EQ(std::ranges::count(turned_away, Errc::kNoResources), std::ssize(turned_away));
}

// On the other providers a library does the accepting.
std::vector<std::string> socket_addresses() {
  std::vector<std::string> addresses = listen_addresses();
  std::erase_if(addresses, [](const std::string& text) {
    return !text.starts_with("tcp") && !text.starts_with("shm");
  });
  return addresses;
}

using Accepting = Authentication;
FABRIC_SUITE_ON(Accepting, socket_addresses());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Accepting);

TEST_P(Accepting, strangers_give_up_their_descriptors_when_none_are_left) {
  for (int i = 0; i < 20; ++i) bare->dial(listener->address());
  Recorder near;
  Recorder far;
  authenticate(near, far, alice);  // So those before it have been accepted.
  start_connect(client, alice);
  limit_descriptors(512);
  std::vector<os::Fd> hoard;
  while (auto copy = os::Fd::duplicate(server_node->worker->fd()))
    hoard.push_back(std::move(*copy));
  accept(server);
  EXPECT_TRUE(run_until([&] { return client.connected; }));
  EXPECT_EQ(turned_away.at(0), Errc::kNoResources);
}

TEST_P(Accepting, a_listener_that_can_accept_nothing_goes_to_sleep_and_recovers) {
  bare->dial(listener->address());
  limit_descriptors(0);
  Worker& worker = *server_node->worker;
  const bool slept = test::eventually([&] {
    for (int i = 0; i < 500; ++i) worker.poll();
    return worker.arm() && !worker.poll();
  });
  limit_descriptors(512);
  EXPECT_TRUE(slept);
  EXPECT_EQ(authenticate(client, server, alice), "alice");
}

}  // namespace
}  // namespace farblock::fabric
