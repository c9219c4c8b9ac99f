// What a key does to tcp, as a relay between the two ends sees it.
#include "fabric/bare_peer.h"
#include "os/text/units.h"

namespace farblock::fabric {
namespace {

class Encrypted : public GuardedTest {
 protected:
  /// Sends and reads back noise. How many of its 16-byte blocks the relay saw in each direction.
  std::pair<std::size_t, std::size_t> blocks_seen_in_a_session(const std::optional<Key>& key) {
    const Region source = client_node->noise(kSessionBytes);
    const Region copy = client_node->zeros(kSessionBytes);
    const Region owned = server_node->zeros(kSessionBytes, Access::kReadWrite);
    authenticate_through_relay(key);
    EXPECT_OK(client->write(source.slice(), owned.remote(), 0));
    EXPECT_OK(client->read(copy.slice(), owned.remote(), 0));
    EXPECT_TRUE(run_all_until([&] { return client.completions.size() == 2; }));
    EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
    const auto seen_by = [&](const BarePeer& tap) {
      const std::string capture = joined(tap.heard);
      EXPECT_GT(capture.size(), kSessionBytes);
      std::size_t count = 0;
      for (std::size_t at = 0; at < kSessionBytes; at += 16) {
        count += capture.find(text_of(bytes_in(source).subspan(at, 16))) != std::string::npos;
      }
      return count;
    };
    return {seen_by(*near_tap), seen_by(*far_tap)};
  }

  static constexpr std::size_t kSessionBytes = 40'000;
};
FABRIC_SUITE_ON(Encrypted, tcp_addresses());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Encrypted);

TEST_P(Encrypted, a_capture_holds_no_payload_and_no_private_data) {
  EXPECT_EQ(blocks_seen_in_a_session(alice), std::pair(std::size_t{0}, std::size_t{0}));
  EXPECT_EQ(joined(near_tap->heard).find(kPrivateData), std::string::npos);
}

TEST_P(Encrypted, a_capture_without_a_key_holds_them_all) {
  ring = KeyRing();
  guard();
  EXPECT_EQ(blocks_seen_in_a_session(std::nullopt),
            std::pair(kSessionBytes / 16, kSessionBytes / 16));
  EXPECT_NE(joined(near_tap->heard).find(kPrivateData), std::string::npos);
}

TEST_P(Encrypted, records_survive_being_cut_anywhere) {
  start_connect_through_relay(alice);
  BarePeer& from_client = *std::exchange(near_tap, nullptr);
  std::array<std::size_t, 2> passed{};
  const auto drip_until = [&](const std::function<bool()>& done) {
    return run_all_until([&] {
      std::size_t way = 0;
      for (const auto& [from, to] : {std::pair{&from_client, far_tap}, {far_tap, &from_client}}) {
        const std::string all = joined(from->heard);
        if (passed[way] < all.size()) to->unsent.push_back({all.substr(passed[way]++, 1)});
        ++way;
      }
      return done();
    });
  };
  ASSERT_TRUE(drip_until([&] { return !requests.empty(); }));
  accept(server);
  const std::vector<std::byte> message = test::random_bytes(300, 1);
  ASSERT_OK(client->send_active({}, slice_of(message)));
  ASSERT_TRUE(drip_until([&] { return !server.messages.empty(); }));
  EXPECT_TRUE(same_bytes(server.messages[0].payload, message));
}

TEST_P(Encrypted, an_altered_record_ends_the_connection_and_is_not_delivered) {
  authenticate_through_relay(alice);
  meddle = [](std::deque<Packet>& packets) { packets.back().head.at(10) ^= 1; };
  ASSERT_OK(client->send_active(bytes_of_text("pay 10")));
  ASSERT_TRUE(run_all_until([&] { return server.closed; }));
  EXPECT_TRUE(fails_with(server, Errc::kDisconnected, "damaged or forged"));
  EXPECT_TRUE(server.messages.empty());
}

TEST_P(Encrypted, a_repeated_record_is_delivered_once) {
  authenticate_through_relay(alice);
  meddle = [](std::deque<Packet>& packets) { packets.push_back(packets.back()); };
  ASSERT_OK(client->send_active(bytes_of_text("pay 10")));
  ASSERT_TRUE(run_all_until([&] { return server.closed; }));
  EXPECT_EQ(server.messages.size(), 1U);
}

TEST_P(Encrypted, a_batch_shares_full_records_and_one_send) {
  authenticate_through_relay(alice);
  const std::vector<std::byte> block = test::random_bytes(2 * kKiB, 1);
  const std::size_t before_bytes = joined(near_tap->heard).size();
  const std::uint64_t doorbells = client_node->worker->counters().doorbells;
  for (int i = 0; i < 24; ++i) ASSERT_OK(client->send_active({}, slice_of(block)));
  ASSERT_TRUE(run_all_until([&] { return server.messages.size() == 24; }));
  EXPECT_EQ(client_node->worker->counters().doorbells - doorbells, 1U);
  const std::string wire = joined(near_tap->heard).substr(before_bytes);
  std::size_t records = 0;
  for (std::size_t at = 0; at < wire.size(); ++records) {
    at += 5 + std::uint8_t(wire.at(at + 3)) * 256U + std::uint8_t(wire.at(at + 4));
  }
  EXPECT_EQ(records, 4U);  // A little over 48 KiB.
}

TEST_P(Encrypted, traffic_goes_on_across_updates_of_its_keys) {
  authenticate_through_relay(alice);
  const std::size_t before_bytes = joined(near_tap->heard).size();
  std::size_t record_bytes = 0;
  constexpr std::size_t kRecords = 20'000;
  for (std::size_t sent = 1; sent <= kRecords; ++sent) {
    ASSERT_OK(client->send_active({}, {}, {.silent = true}));
    client_node->worker->submit();
    if (sent != 1 && sent % 100 != 0) continue;
    ASSERT_TRUE(run_all_until([&] { return server.messages.size() == sent; }));
    if (sent == 1) record_bytes = joined(near_tap->heard).size() - before_bytes;
  }
  constexpr std::size_t kKeyUpdateRecordBytes = 5 + 5 + 1 + 16;
  EXPECT_EQ(joined(near_tap->heard).size() - before_bytes,
            kRecords * record_bytes + kKeyUpdateRecordBytes);
}

TEST_P(Encrypted, junk_and_endless_handshakes_end_at_once) {
  using namespace std::string_literals;
  std::string empty_records = "\x16\x03\x01\x00\x04\x01\x00\x10\x00"s;
  while (empty_records.size() < 20'000) empty_records += "\x16\x03\x01\x00\x01\x00"s;
  for (const std::string& junk : {"GET / HTTP/1.1\r\n\r\n"s, "farblock/2\r\n"s, empty_records,
                                  "\x16\x03\x01\x40\x00\x01\x01\xff\xff"s}) {
    BarePeer& peer = bare->dial(listener->address());
    peer.unsent.push_back({junk});
    ASSERT_TRUE(run_all_until([&] { return peer.closed && !turned_away.empty(); }));
    EXPECT_EQ(std::exchange(turned_away, {}), std::vector{Errc::kProtocol});
  }
}

}  // namespace
}  // namespace farblock::fabric
