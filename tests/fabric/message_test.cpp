// Plain, tagged and active messages.
#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/text/units.h"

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

TEST_P(Messages, every_active_one_is_accepted_by_a_receiver_with_few_slots) {
  constexpr std::size_t kPayloadSize = 128 * kKiB;
  constexpr std::size_t kWindow = 64;
  const std::size_t count = scaled(5000, 200);
  connect({.depth = kWindow}, {.depth = 16});
  std::uint64_t unused = 0;
  for (int slot = 0; slot < 16; ++slot) ASSERT_OK(server->receive({&unused, sizeof(unused)}));
  const Region source = client_node->noise(kPayloadSize + count);
  const Region buffers = server_node->zeros(2 * kWindow * kPayloadSize);
  const auto buffer_of = [&](std::uint64_t number) {
    return buffers.slice(number % (2 * kWindow) * kPayloadSize, kPayloadSize);
  };
  std::size_t intact = 0;
  server.after_message = [&](Message& message) {
    const std::uint64_t number = server.messages.size() - 1;
    EXPECT_OK(message.accept(buffer_of(number), number));
  };
  server.after_completion = [&](const Completion& done) {
    intact += done.status == Errc::kOk &&
              same_bytes({buffer_of(done.context).data, kPayloadSize},
                         bytes_in(source).subspan(done.context, kPayloadSize));
  };
  for (std::size_t number = 0; number < count; ++number) {
    ASSERT_OK(when_there_is_room([&] {
      return client->send_active({}, source.slice(number, kPayloadSize), {.silent = true});
    }));
  }
  ASSERT_TRUE(run_until([&] { return server.completions.size() == count; }));
  EXPECT_EQ(intact, count);
  EXPECT_TRUE(client.completions.empty());
  server.after_completion = nullptr;
}

TEST_P(Messages, a_kept_or_copied_one_is_read_and_accepted_after_its_handler) {
  connect();
  std::vector<Message> kept;
  server.after_message = [&](Message& message) {
    kept.push_back(kept.empty() ? message.keep() : Message(message));
  };
  const auto small = random_bytes(100, 1);
  const auto large = random_bytes(200'001, 2);
  ASSERT_TRUE(completes(client, client->send_active(bytes_of_text("small"), slice_of(small))));
  ASSERT_OK(client->send_active(bytes_of_text("large"), slice_of(large)));
  ASSERT_TRUE(run_until([&] { return kept.size() == 2; }));

  // These reuse the link's buffers, in which the first two arrived.
  server.after_message = nullptr;
  const auto filler = random_bytes(4096, 3);
  for (int i = 0; i < 100; ++i)
    ASSERT_TRUE(completes(client, client->send_active({}, slice_of(filler))));
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_EQ(client->finished(), 1U) << "the large send did not wait";

  EXPECT_EQ(text_of(kept[0].header()), "small");
  EXPECT_TRUE(same_bytes(kept[0].payload(), small));
  EXPECT_EQ(text_of(kept[1].header()), "large");
  std::vector<std::byte> buffer(large.size());
  Message twin = kept[1];
  EXPECT_EQ(kept[1].accept({buffer.data(), 10}), Errc::kInvalidArgument);
  ASSERT_TRUE(completes(server, kept[1].accept(slice_of(buffer))));
  EXPECT_TRUE(same_bytes(buffer, large));
  EXPECT_EQ(twin.accept(slice_of(buffer)), Errc::kInvalidArgument);
  EXPECT_OK(next(client).status);
  ASSERT_TRUE(completes(server, kept[0].accept(slice_of(buffer))));
  EXPECT_TRUE(same_bytes(std::span(buffer).first(100), small));
}

TEST_P(Messages, a_kept_one_is_declined_when_it_is_dropped_and_outlives_its_worker) {
  connect();
  std::vector<Message> kept;
  server.after_message = [&](Message& message) { kept.push_back(message); };
  std::vector<std::byte> large = random_bytes(200'001, 1);
  ASSERT_OK(client->send_active(bytes_of_text("first"), slice_of(large), {.context = 1}));
  ASSERT_OK(client->send_active(bytes_of_text("second"), slice_of(large), {.context = 2}));
  ASSERT_TRUE(run_until([&] { return kept.size() == 2; }));
  kept.pop_back();
  const Completion declined = next(client);
  EXPECT_OK(declined.status);
  EXPECT_EQ(declined.context, 2U);

  polled.pop_back();
  listener.reset();
  server_node.reset();
  EXPECT_EQ(text_of(kept[0].header()), "first");
  EXPECT_EQ(kept[0].accept(slice_of(large)), Errc::kDisconnected);
  EXPECT_EQ(next(client).status, Errc::kDisconnected);
}

TEST_P(Messages, past_the_bound_on_kept_ones_the_sender_waits_and_none_is_lost) {
  connect({}, {.unexpected_bytes = 128 * kKiB});
  std::vector<Message> kept;
  server.after_message = [&](Message& message) { kept.push_back(message); };
  const auto payload = random_bytes(4096, 1);
  std::size_t sent = 0;
  // The round trip lets the sender hear of the bound before it sends more.
  for (; sent < 32; ++sent) {
    ASSERT_OK(client->send_active({}, slice_of(payload), {.silent = true}));
  }
  ASSERT_TRUE(completes(client, client->flush()));
  for (; sent < 40; ++sent) {
    ASSERT_OK(client->send_active({}, slice_of(payload), {.silent = true}));
  }
  settle();
  EXPECT_EQ(kept.size(), 32U);
  kept.clear();
  EXPECT_TRUE(run_until([&] { return server.messages.size() == sent; }));
}

TEST_P(Messages, a_workers_receive_takes_the_oldest_match_of_any_endpoint) {
  Recorder other_client;
  Recorder other_server;
  Worker& worker = *server_node->worker;
  std::vector<std::byte> buffer(200'001);
  ASSERT_OK(worker.receive_tagged(7, kAllBits, slice_of(buffer), 70));
  connect();
  connect(other_client, other_server);
  const auto large = random_bytes(buffer.size(), 1);
  ASSERT_TRUE(completes(other_client, other_client->send_tagged(7, slice_of(large))));
  EXPECT_EQ(next(other_server).context, 70U);
  EXPECT_TRUE(same_bytes(buffer, large));

  // These wait, in this order.
  for (const auto& [from, tag] : {std::pair{&other_client, 1}, {&client, 2}, {&other_client, 3}}) {
    ASSERT_OK((*from)->send_tagged(tag, {"x", 1}, {.silent = true}));
    ASSERT_TRUE(completes(*from, (*from)->flush()));
  }
  for (const auto& [at, tag] : {std::pair{&other_server, 1U}, {&server, 2U}, {&other_server, 3U}}) {
    ASSERT_OK(worker.receive_tagged(0, 0, slice_of(buffer)));
    EXPECT_EQ(next(*at).tag, tag);
  }
  other_client->close();
  EXPECT_TRUE(run_until([&] { return other_client.closed && other_server.closed; }));
}

TEST_P(Messages, an_endpoints_receive_comes_before_its_workers_which_can_be_cancelled) {
  connect();
  Worker& worker = *server_node->worker;
  std::array<char, 3> letters{'.', '.', '.'};
  ASSERT_OK(worker.receive_tagged(0, 0, {&letters[0], 1}, 1));
  ASSERT_OK(worker.receive_tagged(0, 0, {&letters[1], 1}, 2));
  ASSERT_OK(server->receive_tagged(0, 0, {&letters[2], 1}, 3));
  EXPECT_OK(worker.cancel_receive(1));
  EXPECT_EQ(worker.cancel_receive(1), Errc::kNotFound);
  ASSERT_OK(client->send({"p", 1}));
  ASSERT_OK(client->send_tagged(5, {"a", 1}));
  ASSERT_OK(client->send_tagged(5, {"b", 1}));
  EXPECT_EQ(next(server).context, 3U);
  EXPECT_EQ(next(server).context, 2U);
  EXPECT_EQ(std::string_view(letters.data(), 3), ".ba");
}

TEST_P(Messages, those_that_came_before_the_peers_close_can_be_received_after_it) {
  connect();
  ASSERT_OK(client->send({"last", 4}));
  ASSERT_OK(client->send_tagged(1, {"word", 4}));
  client->close();
  ASSERT_TRUE(run_until([&] { return client.closed; }));
  settle();
  std::string text = "........";
  ASSERT_TRUE(completes(server, server->receive({text.data(), 4})));
  EXPECT_EQ(server->receive({text.data(), 4}), Errc::kDisconnected);
  ASSERT_TRUE(completes(server, server_node->worker->receive_tagged(0, 0, {&text[4], 4})));
  EXPECT_EQ(text, "lastword");
  EXPECT_TRUE(run_until([&] { return server.closed; }));
  EXPECT_FALSE(server.error);
}

TEST_P(Messages, a_kept_one_can_be_accepted_after_the_peers_close) {
  connect();
  std::vector<Message> kept;
  server.after_message = [&](Message& message) { kept.push_back(message.keep()); };
  ASSERT_OK(client->send_active({}, {"last", 4}));
  ASSERT_OK(client->send_active({}, {"word", 4}));
  client->close();
  ASSERT_TRUE(run_until([&] { return client.closed && kept.size() == 2; }));
  settle();
  std::string text = "....";
  ASSERT_FALSE(server.closed);
  ASSERT_TRUE(completes(server, kept[0].accept(std::span(text))));
  EXPECT_EQ(text, "last");
  settle();
  EXPECT_FALSE(server.closed);
  kept.pop_back();
  EXPECT_TRUE(run_until([&] { return server.closed; }));
  EXPECT_FALSE(server.error);
}

// Its bytes are addresses, which nobody means to send or to receive into.
static_assert(!std::is_constructible_v<Slices, std::span<std::span<std::byte>>>);
static_assert(!std::is_constructible_v<Slices, std::span<const std::string_view>>);
static_assert(std::is_constructible_v<Slices, std::span<std::array<char, 8>>>);

TEST_P(Messages, lists_and_spans_are_arguments_and_can_be_held_in_a_variable) {
  connect();
  std::array<char, 6> text{};
  const auto arrives = [&](const Slices& data) {
    const Completion done = transfer(data, std::span(text));
    return std::string(text.data(), done.size_bytes);
  };
  const Slice first("abc", 3);
  const Slice second("de", 2);
  const std::array both{second, first};
  const std::array<std::uint16_t, 2> words{0x4141, 0x4242};
  EXPECT_EQ(arrives({first, second}), "abcde");
  EXPECT_EQ(arrives({{"x", 1}, std::span(words)}), "xAABB");
  EXPECT_EQ(arrives(std::span(words)), "AABB");
  EXPECT_EQ(arrives(std::span(both)), "deabc");
  EXPECT_EQ(arrives({both.data(), 1}), "de");

  std::vector<Slices> held;
  for (const char* letters : {"12", "34", "56"}) {
    const Slices one = Slice(letters, 2);
    const Slices two = {Slice(letters, 1), first};
    held.insert(held.end(), {one, two});
  }
  EXPECT_EQ(arrives(held[0]), "12");
  EXPECT_EQ(arrives(held[3]), "3abc");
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
