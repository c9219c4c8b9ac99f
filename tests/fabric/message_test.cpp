// Plain, tagged and active messages.
#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/units.h"

namespace farblock::fabric {
namespace {

using test::random_bytes;

constexpr std::uint64_t kAllBits = ~std::uint64_t{0};

class Messages : public FabricTest {
 protected:
  std::vector<std::size_t> edge_sizes() {
    const std::size_t most = client->limits().inline_bytes;
    return {0, 1, 7, 48, 49, 257, 1025, 4096, most - 1, most, most + 1, 200'001};
  }

  /// Sends `data` into `buffer`, and gives the receive's completion.
  Completion transfer(Slices data, Slices buffer) {
    EXPECT_OK(server->receive(buffer));
    EXPECT_TRUE(completes(client, client->send(data)));
    return next(server);
  }
};
FABRIC_SUITE(Messages);

TEST_P(Messages, every_size_arrives_whole_and_touches_nothing_else) {
  connect();
  for (const std::size_t size : edge_sizes()) {
    SCOPED_TRACE(size);
    const auto data = random_bytes(size, size);
    std::vector<std::byte> buffer(size + 8);
    ASSERT_OK(server->receive(slice_of(buffer), 11));
    ASSERT_OK(client->send(slice_of(data), {.context = 22}));
    const Completion received = next(server);
    const Completion sent = next(client);
    ASSERT_OK(received.status);
    ASSERT_OK(sent.status);
    EXPECT_EQ(received.operation, Operation::kReceive);
    EXPECT_EQ(sent.operation, Operation::kSend);
    EXPECT_EQ(received.context, 11U);
    EXPECT_EQ(sent.context, 22U);
    EXPECT_EQ(received.size_bytes, size);
    EXPECT_TRUE(same_bytes(Bytes(buffer).first(size), data));
    EXPECT_TRUE(all_are(Bytes(buffer).subspan(size), 0));
  }
}

TEST_P(Messages, a_large_one_arrives_from_any_memory) {
  connect();
  const std::size_t size = scaled(3 * kMiB, kMiB) + 3;
  for (const Access access : {Access::kLocal, Access::kRead}) {
    const Region data = client_node->noise(size, access);
    const Region buffer = server_node->zeros(size);
    ASSERT_OK(transfer(data.slice(), buffer.slice()).status);
    EXPECT_TRUE(same_bytes(bytes_in(buffer), bytes_in(data)));
  }
}

TEST_P(Messages, slices_are_gathered_and_scattered) {
  connect();
  for (const std::size_t piece : {3U, 100U, 5000U}) {
    SCOPED_TRACE(piece);
    const auto data = random_bytes(piece * kMaxSlices, piece);
    std::vector<std::byte> buffer(data.size());
    std::vector<std::byte> expected;
    std::vector<Slice> from;
    for (std::size_t i = kMaxSlices; i-- > 0;) {
      const Bytes part = Bytes(data).subspan(i * piece, piece);
      from.push_back(slice_of(part));
      expected.insert(expected.end(), part.begin(), part.end());
    }
    const std::vector<Slice> to{slice_of(Bytes(buffer).first(1)), Slice(),
                                slice_of(Bytes(buffer).subspan(1))};
    ASSERT_OK(transfer(from, to).status);
    EXPECT_TRUE(same_bytes(buffer, expected));
    from.push_back(from.back());
    EXPECT_EQ(client->send(from), Errc::kInvalidArgument);
    EXPECT_EQ(client->receive(from), Errc::kInvalidArgument);
  }
}

TEST_P(Messages, a_long_one_is_cut_and_the_connection_goes_on) {
  connect();
  for (const std::size_t size : {std::size_t{100}, client->limits().inline_bytes + 1}) {
    const auto data = random_bytes(size, size);
    std::vector<std::byte> buffer(20);
    const Completion received = transfer(slice_of(data), Slice(buffer.data(), 10));
    EXPECT_EQ(received.status, Errc::kTruncated);
    EXPECT_EQ(received.size_bytes, size);
    EXPECT_TRUE(same_bytes(Bytes(buffer).first(10), Bytes(data).first(10)));
    EXPECT_TRUE(all_are(Bytes(buffer).subspan(10), 0));
  }
  EXPECT_OK(transfer({}, {}).status);
}

TEST_P(Messages, a_flood_in_both_directions_keeps_its_order_and_content) {
  connect();
  const std::size_t count = scaled(6000, 300);
  const auto data = random_bytes(8192, 1);
  const auto payload = [&](std::uint64_t i) { return Bytes(data).subspan(i % 61, i * 37 % 4097); };
  std::uint64_t arrived[2] = {};
  const auto check = [&](Recorder& end, std::uint64_t& index) {
    Bytes header = end.messages.back().header;
    EXPECT_EQ(take<std::uint64_t>(header), index);
    EXPECT_TRUE(same_bytes(end.messages.back().payload, payload(index++)));
    end.messages.clear();
  };
  client.after_message = [&](Message&) { check(client, arrived[0]); };
  server.after_message = [&](Message&) { check(server, arrived[1]); };
  for (std::uint64_t i = 0; i < count && !HasFailure(); ++i) {
    for (Recorder* end : {&client, &server}) {
      ASSERT_OK(when_there_is_room([&] {
        return (*end)->send_active(bytes_of(i), slice_of(payload(i)), {.silent = true});
      }));
    }
  }
  EXPECT_TRUE(run_until([&] { return arrived[0] + arrived[1] == 2 * count || HasFailure(); }));
}

TEST_P(Messages, past_the_unexpected_bound_sends_wait_and_none_is_lost) {
  constexpr std::size_t kCount = 100;
  connect({}, {.unexpected_bytes = 32 * kKiB});
  const auto data = random_bytes(kCount * kKiB, 1);
  for (std::size_t i = 0; i < kCount; ++i) {
    ASSERT_OK(client->send(Slice(&data[i * kKiB], kKiB), {.context = i}));
  }
  ASSERT_TRUE(run_until([&] { return client.completions.size() >= 16; }));
  settle();
  EXPECT_LE(client.completions.size(), 32U);

  std::vector<std::byte> buffer(data.size());
  for (std::size_t i = 0; i < kCount; ++i) {
    ASSERT_OK(server->receive(Slice(&buffer[i * kKiB], kKiB), i));
  }
  for (std::size_t i = 0; i < kCount; ++i) {
    ASSERT_EQ(next(server).context, i);
    ASSERT_EQ(next(client).context, i);
  }
  EXPECT_TRUE(same_bytes(buffer, data));
}

TEST_P(Messages, a_large_send_completes_when_matched_and_holds_up_no_other) {
  connect();
  const Region data = client_node->noise(client->limits().inline_bytes + 1);
  const Region buffer = server_node->zeros(data.size_bytes());
  ASSERT_OK(client->send_tagged(1, data.slice(), {.context = 1}));
  ASSERT_OK(client->send_tagged(2, {}, {.context = 2}));
  EXPECT_EQ(next(client).context, 2U);
  settle();
  EXPECT_TRUE(client.completions.empty());
  EXPECT_EQ(client->posted(), 2U);
  EXPECT_TRUE(completes(server, server->receive_tagged(1, kAllBits, buffer.slice())));
  EXPECT_EQ(next(client).context, 1U);
  EXPECT_EQ(client->finished(), 2U);
  EXPECT_TRUE(same_bytes(bytes_in(buffer), bytes_in(data)));
}

TEST_P(Messages, a_tag_goes_to_the_oldest_receive_that_matches) {
  connect();
  ASSERT_OK(server->receive({}, 1));
  ASSERT_OK(server->receive_tagged(0x0a, kAllBits, {}, 2));
  ASSERT_OK(server->receive_tagged(0x1f, 0xf0, {}, 3));
  ASSERT_OK(server->receive_tagged(0, 0, {}, 4));
  for (const std::uint64_t tag : {0x12U, 0x13U, 0x0aU}) ASSERT_OK(client->send_tagged(tag, {}));
  for (const auto& [context, tag] : {std::pair{3U, 0x12U}, {4U, 0x13U}, {2U, 0x0aU}}) {
    const Completion received = next(server);
    EXPECT_EQ(received.context, context);
    EXPECT_EQ(received.tag, tag);
  }
  ASSERT_OK(client->send({}));
  EXPECT_EQ(next(server).context, 1U);
}

TEST_P(Messages, a_late_receive_takes_the_oldest_waiting_tag_that_matches) {
  connect();
  const std::string letters = "abc";
  ASSERT_OK(client->send_tagged(kAllBits, Slice(&letters[0], 1), {.silent = true}));
  ASSERT_OK(client->send_tagged(6, Slice(&letters[1], 1), {.silent = true}));
  ASSERT_OK(client->send_tagged(6, Slice(&letters[2], 1), {.silent = true}));
  ASSERT_TRUE(completes(client, client->flush()));
  std::string got = "...";
  EXPECT_TRUE(completes(server, server->receive_tagged(6, kAllBits, Slice(&got[0], 1))));
  EXPECT_TRUE(completes(server, server->receive_tagged(0, 0, Slice(&got[1], 1))));
  EXPECT_TRUE(completes(server, server->receive_tagged(0, 0, Slice(&got[2], 1))));
  EXPECT_EQ(got, "bac");
}

TEST_P(Messages, unmatched_receives_can_be_cancelled_by_context) {
  connect();
  ASSERT_OK(server->receive({}, 1));
  ASSERT_OK(server->receive({}, 2));
  ASSERT_OK(server->receive_tagged(0, 0, {}, 1));
  EXPECT_OK(server->cancel_receive(1));
  EXPECT_EQ(server->cancel_receive(1), Errc::kNotFound);
  EXPECT_EQ(next(server).status, Errc::kCancelled);
  EXPECT_EQ(next(server).status, Errc::kCancelled);
  ASSERT_OK(client->send({}));
  EXPECT_EQ(next(server).context, 2U);
}

TEST_P(Messages, a_post_with_no_slot_is_refused_and_never_completes) {
  connect({.depth = 3});
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK(client->flush());
    ASSERT_OK(client->receive({}));
  }
  EXPECT_EQ(client->send({}), Errc::kQueueFull);
  EXPECT_EQ(client->receive({}), Errc::kQueueFull);
  EXPECT_EQ(client->posted(), 3U);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(next(client).operation, Operation::kFlush);
  EXPECT_TRUE(completes(client, client->send({})));
  settle();
  EXPECT_TRUE(client.completions.empty());
}

TEST_P(Messages, an_active_one_shows_its_header_and_goes_where_the_handler_says) {
  connect();
  std::vector<std::byte> buffer;
  server.after_message = [&](Message& message) {
    EXPECT_EQ(message.is_inline(), message.payload_bytes() <= server->limits().inline_bytes);
    buffer.assign(message.payload_bytes(), {});
    if (!buffer.empty()) {
      EXPECT_EQ(message.accept(Slice(buffer.data(), buffer.size() - 1)), Errc::kInvalidArgument);
    }
    EXPECT_OK(message.accept(slice_of(buffer), 5));
    EXPECT_EQ(message.accept(slice_of(buffer)), Errc::kInvalidArgument);
  };
  for (const std::size_t size : edge_sizes()) {
    SCOPED_TRACE(size);
    const auto header = random_bytes(std::min(size, kMaxHeaderBytes), 1);
    const auto data = random_bytes(size, size);
    ASSERT_TRUE(completes(client, client->send_active(header, slice_of(data))));
    const Completion received = next(server);
    EXPECT_OK(received.status);
    EXPECT_EQ(received.context, 5U);
    EXPECT_TRUE(same_bytes(buffer, data));
    EXPECT_TRUE(same_bytes(server.messages.back().header, header));
    const bool is_inline = size <= client->limits().inline_bytes;
    EXPECT_TRUE(same_bytes(server.messages.back().payload, is_inline ? data : Bytes()));
  }
  EXPECT_EQ(client->send_active(random_bytes(kMaxHeaderBytes + 1, 1)), Errc::kInvalidArgument);
}

TEST_P(Messages, a_declined_payload_is_dropped_and_its_send_succeeds) {
  connect();
  const Region data = client_node->noise(4 * kMiB, Access::kRead);
  EXPECT_TRUE(completes(client, client->send_active({}, data.slice())));
  ASSERT_EQ(server.messages.size(), 1U);
  EXPECT_EQ(server.messages[0].payload_bytes, 4 * kMiB);
  EXPECT_TRUE(server.completions.empty());
  EXPECT_LT(client_node->worker->counters().copied_bytes, 4 * kKiB);
}

TEST_P(Messages, a_header_and_a_list_of_slices_are_copied_by_the_call) {
  start_connect(client);
  std::string header = "header";
  const std::string payload = "payload";
  std::vector<Slice> slices{Slice(&payload[3], 4), Slice(&payload[0], 3)};
  ASSERT_OK(client->send_active(bytes_of_text(header), slices));
  header = "spoilt";
  slices = {Slice(), Slice()};
  accept(server);
  ASSERT_TRUE(run_until([&] { return !server.messages.empty(); }));
  EXPECT_EQ(text_of(server.messages[0].header), "header");
  EXPECT_EQ(text_of(server.messages[0].payload), "loadpay");
}

TEST_P(Messages, a_large_send_takes_one_slot_until_it_is_matched) {
  connect({.depth = 4});
  const Region data = client_node->noise(client->limits().inline_bytes + 1);
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 4; ++i) ASSERT_OK(client->send(data.slice()));
    EXPECT_EQ(client->send({}), Errc::kQueueFull);
    settle();
    EXPECT_EQ(client->send({}), Errc::kQueueFull);
    for (int i = 0; i < 4; ++i) {
      ASSERT_OK(server->receive({}));
      ASSERT_OK(next(client).status);
    }
    ASSERT_TRUE(run_until([&] { return client->finished() == client->posted(); }));
  }
}

TEST_P(Messages, large_sends_that_are_taken_steadily_do_not_time_out_in_the_queue) {
  constexpr int kCount = 12;
  constexpr auto kPause = std::chrono::milliseconds(80);
  connect({.timeout = 8 * kPause});
  const Region data = client_node->noise(client->limits().inline_bytes + 1);
  for (int i = 0; i < kCount; ++i) ASSERT_OK(client->send(data.slice()));
  for (int i = 0; i < kCount; ++i) {
    run_until([] { return false; }, kPause);
    ASSERT_OK(server->receive({}));
    ASSERT_OK(next(client).status);
  }
}

}  // namespace
}  // namespace farblock::fabric
