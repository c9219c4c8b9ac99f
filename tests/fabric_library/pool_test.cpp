// The worker pool and the buffer pool, from many threads.
#include <thread>

#include "farblock/fabric_pool.h"
#include "library_test.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::failed_with;
using test::must;

constexpr std::size_t kThreads = 4;

void on_many_threads(const std::function<void(std::size_t)>& body) {
  std::array<std::jthread, kThreads> threads;
  for (std::size_t index = 0; index < kThreads; ++index) threads[index] = std::jthread(body, index);
}

class Pools : public LibraryTest {
 protected:
  void connect(const EndpointOptions& options = {}) {
    const std::jthread acceptor([&] {
      if (auto accepted = listener.accept(30s, options)) server = std::move(*accepted);
    });
    patient.endpoint = options;
    client = must(client_pool.connect(listener.address(), patient));
  }

  WorkerPool server_pool = must(WorkerPool::create(server_domain, {.workers = 2}));
  WorkerPool client_pool = must(WorkerPool::create(client_domain, {.workers = 2}));
  PoolListener listener = must(server_pool.listen(place()));
  std::optional<SharedEndpoint> server;
  std::optional<SharedEndpoint> client;
};

TEST_P(Pools, a_listener_with_keys_accepts_only_their_holders_and_by_name) {
  KeyRing keys;
  ASSERT_OK(keys.replace({{"alice", key_number(1)}}));
  listener = must(server_pool.listen(place(), keys));
  EXPECT_TRUE(failed_with(client_pool.connect(listener.address(), patient), Errc::kAccessDenied));
  patient.key = key_number(1);
  connect();
  EXPECT_EQ(server->key_name(), "alice");
}

TEST_P(Pools, many_threads_share_one_endpoint_and_its_keys_with_fewer_slots_than_calls) {
  connect({.depth = 2});
  std::array<Region, 8> regions;
  for (Region& region : regions) {
    region = must(server_domain.allocate(kThreads * 256, Access::kReadWrite));
  }
  on_many_threads([&](std::size_t thread) {
    const Region own = must(client_domain.allocate(512));
    for (std::size_t round = 0; round < scaled(200, 10); ++round) {
      const RemoteRegion remote = regions[round % regions.size()].remote();
      const auto data = test::random_bytes(256, round * kThreads + thread);
      std::copy(data.begin(), data.end(), own.data());
      Pending write = client->write(own.slice(0, 256), remote, thread * 256);
      ASSERT_OK(client->read(own.slice(256, 256), remote, thread * 256).wait().status);
      ASSERT_TRUE(write.wait_for(0s)) << "a later call ended first";
      ASSERT_TRUE(same_bytes(bytes_in(own).last(256), data));
    }
  });
}

TEST_P(Pools, many_threads_connect_accept_and_talk_at_once) {
  const std::jthread acceptors([&] {
    on_many_threads([&](std::size_t) {
      const auto peer = listener.accept(30s, {.private_data = bytes_of_text("hello")});
      ASSERT_OK(peer);
      std::uint64_t number = 0;
      const Completion got = peer->receive_tagged(0, 0, Slice(&number, 8)).wait();
      EXPECT_EQ(got.tag, peer->client_id());
      number *= 2;
      EXPECT_OK(peer->send(Slice(&number, 8)).wait().status);
    });
  });
  on_many_threads([&](std::size_t thread) {
    const auto peer =
        client_pool.connect(listener.address(), {.timeout = 30s, .client_id = thread});
    ASSERT_OK(peer);
    EXPECT_EQ(text_of(peer->peer_data()), "hello");
    EXPECT_NE(peer->peer_instance(), 0);
    const std::uint64_t number = 100 + thread;
    std::uint64_t doubled = 0;
    // First, because the peer closes once it has answered, which drops what has no receive.
    Pending answer = peer->receive(Slice(&doubled, 8));
    EXPECT_OK(peer->send_tagged(thread, Slice(&number, 8)).wait().status);
    EXPECT_OK(answer.wait().status);
    EXPECT_EQ(doubled, 2 * number);
  });
}

TEST_P(Pools, the_other_calls_reach_the_peer) {
  connect();
  const Region remote = must(server_domain.allocate(64, Access::kReadWrite));
  const Region own = must(client_domain.allocate(8));
  std::memcpy(own.data(), "abcdefgh", 8);
  const std::array swapped{own.slice(4, 4), own.slice(0, 4)};
  EXPECT_OK(client->write_with_immediate(swapped, remote.remote(), 8, 1).wait().status);
  EXPECT_OK(client->atomic_write(0x3837363534333231, remote.remote(), 16).wait().status);
  EXPECT_OK(client->send_active(bytes_in(own), own.slice()).wait().status);
  EXPECT_OK(client->flush().wait().status);
  server.reset();  // Orders the owner's stores before our look, for ThreadSanitizer.
  EXPECT_EQ(text_of(bytes_in(remote).subspan(8, 16)), "efghabcd12345678");
}

TEST_P(Pools, a_read_gives_the_old_bytes_and_the_last_of_two_writes_stays) {
  connect();
  for (const std::size_t size : {std::size_t{4096}, std::size_t{1} << 20}) {
    const Region remote = must(server_domain.allocate(size, Access::kReadWrite));
    const Region own = must(client_domain.allocate(3 * size));
    for (unsigned char round = 1; round <= static_cast<unsigned char>(scaled(50, 5)); ++round) {
      std::memset(own.data() + size, 0xff, size);
      std::memset(own.data() + 2 * size, round, size);
      Pending read = client->read(own.slice(0, size), remote.remote(), 0);
      Pending first = client->write(own.slice(size, size), remote.remote(), 0);
      Pending last = client->write(own.slice(2 * size, size), remote.remote(), 0);
      ASSERT_OK(last.wait().status);
      ASSERT_OK(read.wait().status);
      ASSERT_TRUE(all_are(bytes_in(own).first(size), round - 1));
    }
    ASSERT_OK(client->flush().wait().status);
  }
}

TEST_P(Pools, silent_calls_outnumber_the_slots_and_a_fence_waits_for_a_large_send) {
  connect({.depth = 2});
  const Region remote = must(server_domain.allocate(64 * 2048, Access::kReadWrite));
  const Region own = must(client_domain.allocate(2 * remote.size_bytes()));
  const auto data = test::random_bytes(remote.size_bytes(), 1);
  std::copy(data.begin(), data.end(), own.data());
  for (std::size_t at = 0; at < data.size(); at += 2048) {
    static_cast<void>(client->write(own.slice(at, 2048), remote.remote(), at, {.silent = true}));
  }
  const Completion read =
      client->read(own.slice(data.size(), data.size()), remote.remote(), 0, {.context = 9}).wait();
  EXPECT_OK(read.status);
  EXPECT_EQ(read.context, 9U);
  EXPECT_TRUE(same_bytes(bytes_in(own).last(data.size()), data));

  Pending large = client->send(slice_of(data));
  Pending fenced = client->flush({.fence = true});
  EXPECT_FALSE(fenced.wait_for(30ms));
  std::vector<std::byte> buffer(data.size());
  EXPECT_OK(server->receive(std::span(buffer)).wait().status);
  EXPECT_OK(fenced.wait().status);
  EXPECT_OK(large.wait().status);
}

TEST_P(Pools, a_failed_silent_write_fails_the_next_flush_of_each_thread) {
  connect();
  const Region own = must(client_domain.allocate(8));
  const RemoteRegion gone = must(server_domain.allocate(8, Access::kWrite)).remote();
  static_cast<void>(client->write(own.slice(), gone, 0, {.silent = true}));
  std::jthread([&] { EXPECT_EQ(client->flush().wait().status, Errc::kAccessDenied); }).join();
  EXPECT_EQ(client->flush().wait().status, Errc::kAccessDenied);
  EXPECT_OK(client->flush().wait().status);

  static_cast<void>(client->write(own.slice(0, 9), gone, 0, {.silent = true}));
  EXPECT_NE(client->flush().wait().status, Errc::kOk) << "a refused post went unnoticed";
  EXPECT_FALSE(client->error());
}

TEST_P(Pools, an_atomic_write_does_not_land_after_a_lost_silent_write) {
  connect();
  const Region own = must(client_domain.allocate(8));
  const Region log = must(server_domain.allocate(8, Access::kWrite));
  const RemoteRegion gone = must(server_domain.allocate(8, Access::kWrite)).remote();
  const auto expect_lost = [&](Errc cause) {
    std::jthread([&] { EXPECT_EQ(client->flush().wait().status, cause); }).join();
    static_cast<void>(client->flush({.silent = true}));
    EXPECT_EQ(client->atomic_write(1, log.remote(), 0).wait().status, cause);
    EXPECT_EQ(client->flush().wait().status, cause);
    EXPECT_OK(client->flush().wait().status);
    EXPECT_EQ(log.data()[0], std::byte{0});
  };
  static_cast<void>(client->write(own.slice(), log.remote(), 1, {.silent = true}));
  expect_lost(Errc::kOutOfRange);
  static_cast<void>(client->write(own.slice(), gone, 0, {.silent = true}));
  expect_lost(Errc::kAccessDenied);
  EXPECT_OK(client->atomic_write(1, log.remote(), 0).wait().status);
}

TEST_P(Pools, a_lost_silent_read_fails_the_next_read_of_each_thread) {
  connect();
  const Region own = must(client_domain.allocate(8));
  const Region remote = must(server_domain.allocate(8, Access::kRead));
  const auto read = [&] { return client->read(own.slice(), remote.remote(), 0).wait().status; };
  static_cast<void>(client->read(own.slice(), remote.remote(), 1, {.silent = true}));
  std::jthread([&] { EXPECT_EQ(read(), Errc::kOutOfRange); }).join();
  EXPECT_EQ(read(), Errc::kOutOfRange);
  EXPECT_OK(read());
}

TEST_P(Pools, an_earlier_flush_does_not_use_up_the_warning_of_a_refused_silent_write) {
  connect();
  const Region own = must(client_domain.allocate(8));
  const Region remote = must(server_domain.allocate(8, Access::kWrite));
  std::vector<std::byte> data(128 * 1024);
  std::vector<std::byte> buffer(data.size());
  Pending large = client->send(std::span(data));
  Pending earlier = client->flush({.fence = true});
  EXPECT_EQ(client->write(own.slice(), remote.remote(), 1, {.silent = true}).wait().status,
            Errc::kOutOfRange);
  EXPECT_OK(server->receive(std::span(buffer)).wait().status);
  earlier.wait();
  EXPECT_EQ(client->flush().wait().status, Errc::kOutOfRange);
  EXPECT_OK(client->flush().wait().status);
}

TEST_P(Pools, a_buffer_that_is_given_back_in_use_is_not_handed_out_until_that_ends) {
  connect();
  const BufferPool pool = must(BufferPool::create(server_domain, 1, 8));
  ASSERT_EQ(pool.take(), 0);
  Pending receive = server->receive(pool.slice(0));
  EXPECT_OK(pool.give_back(0));
  EXPECT_EQ(pool.take(), std::nullopt);
  EXPECT_EQ(server->send(pool.slice(0)).wait().status, Errc::kInvalidArgument);
  EXPECT_OK(client->send({"x", 1}).wait().status);
  EXPECT_OK(receive.wait().status);
  EXPECT_EQ(pool.take(), 0);
  EXPECT_TRUE(failed_with(BufferPool::create(server_domain, (std::uint64_t{1} << 32) + 1, 8),
                          Errc::kInvalidArgument));
}

TEST_P(Pools, a_child_of_fork_gets_errors_and_leaves_its_parent_unharmed) {
  connect();
  std::uint64_t word = 0;
  Pending receive = client->receive({&word, 8});
  EXPECT_TRUE(holds_in_a_child([&] {
    const bool refused = receive.wait().status == Errc::kDisconnected &&
                         client->flush().wait().status == Errc::kDisconnected &&
                         failed_with(*client->error(), Errc::kDisconnected, "fork()") &&
                         !client_pool.connect(listener.address()) && !listener.accept(30s) &&
                         !server_pool.listen(place());
    client.reset();
    server.reset();
    const PoolListener last = std::move(listener);
    return refused;
  }));
  EXPECT_OK(server->send({"12345678", 8}).wait().status);
  EXPECT_OK(receive.wait().status);
}

TEST_P(Pools, a_refused_post_ends_with_its_code_and_keeps_the_connection) {
  connect();
  const Region remote = must(server_domain.allocate(64, Access::kRead));
  const Region own = must(client_domain.allocate(8));
  const std::vector<Slice> too_many(kMaxSlices + 1, own.slice());
  EXPECT_EQ(client->send(too_many).wait().status, Errc::kInvalidArgument);
  EXPECT_EQ(client->write(own.slice(), remote.remote(), 0).wait().status, Errc::kAccessDenied);
  EXPECT_EQ(client->read(own.slice(), remote.remote(), 60).wait().status, Errc::kOutOfRange);
  EXPECT_EQ(client->flush_persistent(remote.remote(), 0, 8).wait().status, Errc::kUnsupported);
  EXPECT_OK(client->flush().wait().status);
  EXPECT_FALSE(client->error());
}

TEST_P(Pools, a_receive_can_be_cancelled_whether_it_has_a_slot_or_waits_for_one) {
  connect({.depth = 1});
  std::array<std::uint64_t, 4> words{};
  Pending posted = server->receive(Slice(&words[0], 8));
  Pending waiting = server->receive(Slice(&words[1], 8));
  { const Pending dropped = server->receive(Slice(&words[2], 8)); }
  Pending kept = server->receive(Slice(&words[3], 8));
  EXPECT_FALSE(posted.wait_for(2ms));
  waiting.cancel();
  posted.cancel();
  EXPECT_EQ(waiting.wait().status, Errc::kCancelled);
  EXPECT_EQ(posted.wait().status, Errc::kCancelled);

  const std::uint64_t word = 7;
  EXPECT_OK(client->send(Slice(&word, 8)).wait().status);
  EXPECT_OK(kept.wait().status);
  EXPECT_EQ(words, (std::array<std::uint64_t, 4>{0, 0, 0, 7}));
}

TEST_P(Pools, a_lost_peer_ends_every_waiting_call_and_every_later_one) {
  connect({.depth = 1});
  std::uint64_t word = 0;
  Pending posted = client->receive(Slice(&word, 8));
  Pending waiting = client->receive(Slice(&word, 8));
  server->abort();
  EXPECT_EQ(posted.wait().status, Errc::kDisconnected);
  EXPECT_EQ(waiting.wait().status, Errc::kDisconnected);
  EXPECT_EQ(client->flush().wait().status, Errc::kDisconnected);
  EXPECT_TRUE(failed_with(client->error().value_or(Error{}), Errc::kDisconnected));
}

TEST_P(Pools, messages_that_came_before_the_peers_close_can_be_received_after_it) {
  connect();
  EXPECT_OK(client->send_tagged(5, Slice("five", 4)).wait().status);
  EXPECT_OK(client->send(Slice("plain", 5)).wait().status);
  EXPECT_OK(client->send_tagged(6, Slice("six", 3)).wait().status);
  client.reset();
  std::string text = ".....";
  const Slice buffer(text.data(), text.size());
  EXPECT_EQ(server->receive_tagged(7, 7, buffer).wait().status, Errc::kDisconnected);
  EXPECT_EQ(server->receive_tagged(6, 7, buffer).wait().size_bytes, 3U);
  EXPECT_EQ(text, "six..");
  EXPECT_OK(server->receive(buffer).wait().status);
  EXPECT_EQ(text, "plain");
  const Completion cut = server->receive_tagged(0, 0, Slice(text.data(), 2)).wait();
  EXPECT_EQ(cut.status, Errc::kTruncated);
  EXPECT_EQ(cut.tag, 5U);
  EXPECT_EQ(text, "fiain");
  EXPECT_EQ(server->receive(buffer).wait().status, Errc::kDisconnected);
  EXPECT_FALSE(server->error());
}

TEST_P(Pools, endpoints_outlive_their_pool_and_listener) {
  connect();
  {
    const auto gone =
        std::tuple(std::move(listener), std::move(server_pool), std::move(client_pool));
  }
  EXPECT_OK(client->flush().wait().status);
  client->close();
  EXPECT_EQ(client->flush().wait().status, Errc::kDisconnected);
}

TEST_P(Pools, failures_to_connect_and_accept_are_reported) {
  EXPECT_TRUE(failed_with(listener.accept(1ms), Errc::kTimedOut));
  EXPECT_TRUE(failed_with(client_pool.connect("nonsense"), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(client_pool.listen("nonsense"), Errc::kInvalidArgument));
  EXPECT_TRUE(
      failed_with(WorkerPool::create(client_domain, {.workers = 0}), Errc::kInvalidArgument));
  EXPECT_TRUE(
      failed_with(WorkerPool::create(client_domain, {.cpus = {100000}}), Errc::kInvalidArgument));

  // Two peers that nobody accepts: one gives up, and one is there when the listener closes.
  EXPECT_TRUE(
      failed_with(client_pool.connect(listener.address(), {.timeout = 100ms}), Errc::kTimedOut));
  const std::string address = listener.address();
  const std::jthread closer([gone = std::move(listener)]() mutable {
    const PoolListener last = std::move(gone);
    std::this_thread::sleep_for(50ms);
  });
  EXPECT_FALSE(client_pool.connect(address, patient));
}

TEST_P(Pools, no_buffer_is_ever_with_two_threads) {
  const BufferPool pool = must(BufferPool::create(client_domain, kThreads - 1, 8));
  on_many_threads([&](std::size_t) {
    for (std::size_t done = 0; done < scaled(20000, 100);) {
      if (const std::optional<std::uint32_t> index = pool.take()) {
        ++*reinterpret_cast<std::uint64_t*>(pool.slice(*index).data);
        if (++done % 1000 == 0) std::this_thread::yield();
        ASSERT_OK(pool.give_back(*index));
      }
    }
  });
  std::uint64_t total = 0;
  while (const auto index = pool.take()) {
    total += *reinterpret_cast<std::uint64_t*>(pool.slice(*index).data);
  }
  EXPECT_EQ(total, kThreads * scaled(20000, 100));
}

TEST_P(Pools, buffers_are_registered_and_misuse_is_refused) {
  connect();
  const BufferPool ours = must(BufferPool::create(client_domain, 2, 100));
  const BufferPool theirs = must(BufferPool::create(server_domain, 3, 100, Access::kRead));
  std::memset(theirs.slice(2).data, 7, 100);
  const RemoteRegion remote = theirs.region().remote();
  EXPECT_OK(client->read(ours.slice(1), remote, theirs.offset_bytes(2)).wait().status);
  EXPECT_TRUE(all_are({ours.slice(1).data, 100}, 7));
  EXPECT_EQ(client->send(ours.slice(2)).wait().status, Errc::kInvalidArgument);
  EXPECT_EQ(client->send(ours.slice(0, 101)).wait().status, Errc::kInvalidArgument);

  EXPECT_EQ(ours.give_back(0), Errc::kInvalidArgument);
  EXPECT_EQ(ours.take(), 0);
  EXPECT_EQ(ours.take(), 1);
  EXPECT_EQ(ours.take(), std::nullopt);
  EXPECT_OK(ours.give_back(0));
  EXPECT_EQ(ours.give_back(0), Errc::kInvalidArgument);
  EXPECT_EQ(ours.give_back(2), Errc::kInvalidArgument);
  EXPECT_EQ(ours.take(), 0);
  EXPECT_TRUE(failed_with(BufferPool::create(client_domain, 0, 8), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(BufferPool::create(client_domain, 2, SIZE_MAX), Errc::kInvalidArgument));
}

FABRIC_SUITE(Pools);

}  // namespace
}  // namespace farblock::fabric
