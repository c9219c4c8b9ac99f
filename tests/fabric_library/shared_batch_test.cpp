// Batches and atomics through a SharedEndpoint and a Session.
#include <algorithm>

#include "farblock/fabric_session.h"
#include "handler_rig.h"

namespace farblock::fabric {
namespace {

using test::must;

class SharedBatches : public HandlerRig {
 protected:
  void connect(std::uint32_t depth = 256) {
    serve({});
    patient.endpoint.depth = depth;
    client = new_client();
  }

  std::uint64_t word_at(std::uint64_t offset_bytes) {
    const Completion done = client->fetch_add(remote, offset_bytes, 0).wait();
    EXPECT_OK(done.status);
    return done.old_value;
  }

  Region table = must(server_domain.allocate(4096, Access::kReadWrite));
  const RemoteRegion remote = table.remote();
  Region own = must(client_domain.allocate(8192));
};

TEST_P(SharedBatches, a_batch_that_waits_for_a_slot_has_copied_its_list_and_descriptors) {
  const Region second = must(server_domain.allocate(64, Access::kReadWrite));
  const auto data = test::random_bytes(96, 1);
  const Region source = must(client_domain.allocate(data.size()));
  std::ranges::copy(data, source.data());
  const auto ranges_in = [](const Region& local, const std::vector<RemoteRegion>& to) {
    return std::vector<BatchRange>{{local.slice(0, 32), &to[0], 1000},
                                   {local.slice(32, 32), &to[0], 8},
                                   {local.slice(64, 32), &to[1], 32}};
  };

  // The send holds the only slot until the server's handler drops it.
  serve({.message = keep_in(kept)});
  patient.endpoint.depth = 1;
  client = new_client();
  const std::vector<std::byte> large(std::size_t{2} << 20);
  Pending blocker = client->send_active({}, slice_of(large));
  std::vector descriptors{remote, second.remote()};
  std::vector list = ranges_in(source, descriptors);
  Pending write = client->write_batch(list, {.context = 5});
  Pending read = client->read_batch(ranges_in(own, descriptors));
  std::ranges::fill(descriptors, RemoteRegion{});
  std::ranges::fill(list, BatchRange{});
  EXPECT_FALSE(write.wait_for({}));
  kept.take();
  const Completion written = write.wait();
  EXPECT_OK(written.status);
  EXPECT_EQ(written.context, 5U);
  EXPECT_EQ(written.size_bytes, data.size());
  EXPECT_OK(read.wait().status);
  EXPECT_TRUE(same_bytes(bytes_in(own).first(data.size()), data));
}

TEST_P(SharedBatches, a_batch_takes_effect_in_order_with_the_calls_around_it) {
  connect();
  const auto halves = [&](std::size_t start) {
    return std::array{BatchRange{own.slice(start, 1024), &remote, 3072},
                      BatchRange{own.slice(start + 1024, 1024), &remote, 0}};
  };
  for (unsigned char round = 1; round <= static_cast<unsigned char>(scaled(50, 5)); ++round) {
    std::memset(own.data() + 2048, 0xff, 2048);
    std::memset(own.data() + 4096, round, 2048);
    Pending read = client->read_batch(halves(0));
    static_cast<void>(client->write_batch(halves(2048), {.silent = true}));
    ASSERT_OK(client->write_batch(halves(4096)).wait().status);
    ASSERT_OK(read.wait().status);
    ASSERT_TRUE(all_are(bytes_in(own).first(2048), round - 1));
  }
  EXPECT_OK(client->flush().wait().status);
}

TEST_P(SharedBatches, a_bad_list_is_refused_whole_and_an_empty_one_succeeds) {
  connect();
  std::memset(own.data(), 1, 8);
  const BatchRange good{own.slice(0, 8), &remote, 0};
  const auto write = [&](const std::vector<BatchRange>& ranges) {
    return client->write_batch(ranges).wait().status;
  };
  EXPECT_EQ(write({good, {own.slice(0, 8), nullptr, 0}}), Errc::kInvalidArgument);
  EXPECT_EQ(write({good, {own.slice(8192, 8), &remote, 0}}), Errc::kInvalidArgument);
  EXPECT_EQ(write({good, {own.slice(0, 8), &remote, 4090}}), Errc::kOutOfRange);
  EXPECT_EQ(write(std::vector(kMaxBatchRanges + 1, good)), Errc::kInvalidArgument);
  EXPECT_OK(write({}));
  EXPECT_EQ(word_at(0), 0U);
  EXPECT_OK(own.withdraw());
}

TEST_P(SharedBatches, many_threads_count_and_lock_with_atomics) {
  connect(2);
  constexpr std::size_t kCounter = 0;
  constexpr std::size_t kLock = 8;
  constexpr std::size_t kGuarded = 16;
  const std::size_t rounds = scaled(50, 3);
  std::vector<std::uint64_t> tickets(3 * rounds);
  const auto work = [&](std::size_t thread) {
    const Slice word = own.slice(thread * 8, 8);
    for (std::size_t round = 0; round < rounds; ++round) {
      tickets[thread * rounds + round] = client->fetch_add(remote, kCounter, 1).wait().old_value;
      while (client->compare_swap(remote, kLock, 0, thread + 1).wait().old_value != 0) {
      }
      ASSERT_OK(client->read(word, remote, kGuarded).wait().status);
      ++*reinterpret_cast<std::uint64_t*>(word.data);
      static_cast<void>(client->write(word, remote, kGuarded, {.silent = true}));
      ASSERT_EQ(client->compare_swap(remote, kLock, thread + 1, 0).wait().old_value, thread + 1);
    }
  };
  { const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2)}; }
  std::ranges::sort(tickets);
  for (std::size_t index = 0; index < tickets.size(); ++index) ASSERT_EQ(tickets[index], index);
  EXPECT_EQ(word_at(kGuarded), tickets.size());
}

TEST_P(SharedBatches, a_lost_silent_batch_or_atomic_stops_atomics_until_the_flush) {
  connect();
  const RemoteRegion gone = must(server_domain.allocate(8, Access::kReadWrite)).remote();
  const Post silent{.silent = true};
  const auto expect_lost = [&](Pending&& /*call*/, Errc cause) {
    EXPECT_EQ(client->compare_swap(remote, 0, 0, 1).wait().status, cause);
    EXPECT_EQ(client->fetch_add(remote, 0, 1).wait().status, cause);
    EXPECT_EQ(client->flush().wait().status, cause);
    EXPECT_EQ(word_at(0), 0U);
  };
  const auto one = [](const Slice& local, const RemoteRegion& region, std::uint64_t offset_bytes) {
    return std::array{BatchRange{local, &region, offset_bytes}};
  };
  const Slice word = own.slice(0, 8);
  expect_lost(client->write_batch(one(word, remote, 4096), silent), Errc::kOutOfRange);
  expect_lost(client->write_batch(one({nullptr, 1}, remote, 8), silent), Errc::kInvalidArgument);
  expect_lost(client->write_batch(one(word, gone, 0), silent), Errc::kAccessDenied);
  expect_lost(client->fetch_add(remote, 12, 1, silent), Errc::kInvalidArgument);
  expect_lost(client->compare_swap(gone, 0, 0, 1, silent), Errc::kAccessDenied);

  static_cast<void>(client->read_batch(one(word, remote, 4096), silent));
  EXPECT_EQ(client->read_batch(one(word, remote, 0)).wait().status, Errc::kOutOfRange);
  EXPECT_OK(client->read_batch(one(word, remote, 0)).wait().status);
}

TEST_P(SharedBatches, a_session_reports_atomics_with_their_old_values_and_batches_once) {
  serve({});
  std::vector<std::string> events;
  const auto noting = [&](const char* name) {
    return [&events, name](const Event& event) {
      events.push_back(fmt::format("{} {}: {} bytes, old {}", name, event.context, event.size_bytes,
                                   event.old_value));
    };
  };
  ClientSession session = must(ClientSession::create(client_domain));
  session.handlers().atomic_done = noting("atomic");
  session.handlers().write_done = noting("write");
  session.handlers().read_done = noting("read");
  session.handlers().operation_failed = noting("failed");
  session.handlers().after_connect = [&](Endpoint& channel) {
    const std::array ranges{BatchRange{own.slice(0, 3), &remote, 100},
                            BatchRange{own.slice(8, 4), &remote, 200}};
    EXPECT_OK(channel.fetch_add(remote, 0, 40, {.context = 1}));
    EXPECT_OK(channel.fetch_add(remote, 0, 2, {.context = 2, .silent = true}));
    EXPECT_OK(channel.compare_swap(remote, 0, 42, 7, {.context = 3}));
    EXPECT_OK(channel.compare_swap(remote, 0, 42, 8, {.context = 4}));
    EXPECT_OK(channel.write_batch(ranges, {.context = 5}));
    EXPECT_OK(channel.read_batch(ranges, {.context = 6, .fence = true}));
    channel.close();
  };
  must(session.connect(server->address(), patient));
  ASSERT_OK(session.run());
  EXPECT_EQ(events,
            (std::vector<std::string>{"atomic 1: 8 bytes, old 0", "atomic 3: 8 bytes, old 42",
                                      "atomic 4: 8 bytes, old 7", "write 5: 7 bytes, old 0",
                                      "read 6: 7 bytes, old 0"}));
}

FABRIC_SUITE(SharedBatches);

}  // namespace
}  // namespace farblock::fabric
