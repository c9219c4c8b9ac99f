// What a withdrawn region fails, and what it leaves alone.
#include "fabric/fixture.h"
#include "os/bytes.h"

namespace farblock::fabric {
namespace {

// Large enough for tcp to place a write's payload as it arrives.
constexpr std::size_t kRegionSize = 200'000;

class Withdrawal : public FabricTest {
 protected:
  /// Leaves the client with the keys of both regions.
  void prepare(const EndpointOptions& client_options = {},
               const EndpointOptions& server_options = {}) {
    source = client_node->noise(kRegionSize);
    copy = client_node->zeros(kRegionSize);
    to_withdraw = server_node->zeros(kRegionSize, Access::kReadWrite);
    other = server_node->zeros(kRegionSize, Access::kReadWrite);
    gone = to_withdraw.remote();
    connect(client_options, server_options);
    for (const RemoteRegion& region : {gone, other.remote()}) {
      ASSERT_TRUE(completes(client, client->read(copy.slice(), region, 0)));
    }
  }

  /// The flush is answered after the request to drop the key.
  void withdraw_and_tell() {
    ASSERT_TRUE(withdraw(to_withdraw));
    ASSERT_TRUE(completes(client, client->flush()));
  }

  void expect_next(std::uint64_t context, Errc status) {
    const Completion completion = next(client);
    EXPECT_EQ(completion.context, context);
    EXPECT_EQ(completion.status, status);
  }

  void expect_connection_works() {
    ASSERT_OK(client->write(source.slice(), other.remote(), 0, {.silent = true}));
    ASSERT_TRUE(completes(client, client->flush()));
    EXPECT_TRUE(same_bytes(bytes_in(other), bytes_in(source)));
    ASSERT_OK(client->atomic_write(0, other.remote(), 0, {.silent = true}));
    ASSERT_TRUE(completes(client, client->flush()));
    EXPECT_TRUE(all_are(bytes_in(other).first(8), 0));
    EXPECT_FALSE(client.error || server.error);
  }

  Region source;
  Region copy;
  Region to_withdraw;
  Region other;
  RemoteRegion gone;
};
FABRIC_SUITE(Withdrawal);

TEST_P(Withdrawal, operations_on_the_region_fail_and_those_between_them_succeed) {
  prepare();
  withdraw_and_tell();
  ASSERT_OK(client->read(copy.slice(), gone, 0, {.context = 1}));
  ASSERT_OK(client->read(copy.slice(), other.remote(), 0, {.context = 2}));
  ASSERT_OK(client->write_with_immediate(source.slice(), gone, 0, 7, {.context = 3}));
  ASSERT_OK(client->send_active({}, {}, {.context = 4}));
  ASSERT_OK(client->atomic_write(1, gone, 0, {.context = 5}));
  for (std::uint64_t context = 1; context <= 5; ++context) {
    expect_next(context, context % 2 == 0 ? Errc::kOk : Errc::kAccessDenied);
  }
  expect_connection_works();
  EXPECT_EQ(server.messages.size(), 1U);
  EXPECT_TRUE(server.immediates.empty());
  EXPECT_TRUE(all_are(bytes_in(to_withdraw), 0));
}

TEST_P(Withdrawal, a_region_that_was_destroyed_before_its_first_use_fails_alone_too) {
  prepare();
  gone = server_node->zeros(kRegionSize, Access::kRead).remote();
  ASSERT_OK(client->read(copy.slice(), gone, 0, {.context = 1}));
  expect_next(1, Errc::kAccessDenied);
  expect_connection_works();
}

TEST_P(Withdrawal, no_flush_atomic_write_or_read_speaks_for_a_silent_one_that_failed) {
  prepare();
  withdraw_and_tell();
  ASSERT_OK(client->write(source.slice(), gone, 0, {.context = 1, .silent = true}));
  expect_next(1, Errc::kAccessDenied);
  ASSERT_OK(client->atomic_write(1, other.remote(), 0, {.context = 2}));
  ASSERT_OK(client->flush({.context = 3}));
  expect_next(2, Errc::kAccessDenied);
  expect_next(3, Errc::kAccessDenied);
  EXPECT_TRUE(all_are(bytes_in(other), 0));

  ASSERT_OK(client->read(copy.slice(0, 8), gone, 0, {.context = 4, .silent = true}));
  ASSERT_OK(client->read(copy.slice(8, 8), other.remote(), 0, {.context = 5}));
  expect_next(4, Errc::kAccessDenied);
  expect_next(5, Errc::kAccessDenied);
  expect_connection_works();
}

TEST_P(Withdrawal, a_write_that_crosses_it_fails_the_flush_and_lets_no_atomic_write_land) {
  if (scheme() != "shm" && scheme() != "tcp")
    GTEST_SKIP() << "a withdrawal waits for the peer here";
  prepare();
  ASSERT_OK(to_withdraw.withdraw());
  ASSERT_OK(client->write_with_immediate(source.slice(), gone, 0, 7, {.silent = true}));
  ASSERT_OK(client->atomic_write(1, other.remote(), 0, {.silent = true}));
  ASSERT_OK(client->flush({.context = 1}));
  ASSERT_OK(client->read(copy.slice(), gone, 0, {.context = 2}));
  ASSERT_TRUE(run_until(
      [&] { return !client.completions.empty() && client.completions.back().context == 2; }));
  ASSERT_GE(client.completions.size(), 2U);
  EXPECT_EQ(client.completions[client.completions.size() - 2].context, 1U);
  for (const Completion& done : client.completions) EXPECT_EQ(done.status, Errc::kAccessDenied);
  client.completions.clear();
  EXPECT_TRUE(all_are(bytes_in(to_withdraw), 0));
  EXPECT_TRUE(all_are(bytes_in(other), 0));
  EXPECT_TRUE(server.immediates.empty());
  expect_connection_works();
}

TEST_P(Withdrawal, it_ends_the_connection_if_the_other_end_has_asked_for_that) {
  prepare({}, {.end_on_any_failure = true});
  withdraw_and_tell();
  ASSERT_OK(client->write(source.slice(), gone, 0, {.silent = true}));
  ASSERT_OK(client->send_active({}));
  EXPECT_TRUE(fails_with(client, Errc::kAccessDenied, "withdrawn"));
  EXPECT_TRUE(run_until([&] { return server.closed; }));
  EXPECT_TRUE(server.messages.empty());
}

TEST_P(Withdrawal, a_large_send_keeps_its_region_busy_and_arrives) {
  prepare();
  Region sent = client_node->noise(kRegionSize, Access::kRead);
  ASSERT_OK(client->send(sent.slice()));
  EXPECT_EQ(sent.withdraw(), Errc::kBusy);
  ASSERT_TRUE(completes(server, server->receive(other.slice())));
  EXPECT_TRUE(same_bytes(bytes_in(other), bytes_in(sent)));
  EXPECT_OK(next(client).status);
  EXPECT_TRUE(withdraw(sent));
}

}  // namespace
}  // namespace farblock::fabric
