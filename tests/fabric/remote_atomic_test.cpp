// Compare-and-swap and fetch-and-add: their results, their order, and peers that contend.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "fabric/peer_process.h"
#include "os/bytes.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using test::must;

std::uint64_t word_in(const Region& region, std::size_t offset_bytes = 0) {
  Bytes rest = bytes_in(region).subspan(offset_bytes);
  return take<Le64>(rest).value();
}

void set_word(const Region& region, std::uint64_t value) {
  const Le64 word = value;
  std::memcpy(region.data(), &word, sizeof word);
}

class RemoteAtomic : public FabricTest {
 protected:
  // Large enough for a read's answer to be sent after later requests have arrived.
  static constexpr std::size_t kOwnedBytes = 300'000 * 8;

  /// `alias` is the same memory with no descriptor, which on shm the owner must work on.
  void allocate(std::size_t size_bytes = 64) {
    owned = server_node->zeros(size_bytes, Access::kReadWrite);
    alias =
        must(server_node->domain.register_memory(bytes_in(owned), {.access = Access::kReadWrite}));
    local = client_node->zeros(size_bytes);
  }

  void prepare(std::size_t size_bytes = 64) {
    allocate(size_bytes);
    connect();
    for (const RemoteRegion& region : both()) ASSERT_OK(client->prepare(region));
    ASSERT_TRUE(completes(client, client->flush()));
  }

  [[nodiscard]] std::array<RemoteRegion, 2> both() const {
    return {owned.remote(), alias.remote()};
  }

  std::uint64_t result_of(Errc posted) {
    EXPECT_OK(posted);
    const Completion completion = next(client);
    EXPECT_OK(completion.status);
    return completion.old_value;
  }

  Region owned;
  Region alias;
  Region local;
};
FABRIC_SUITE(RemoteAtomic);

TEST_P(RemoteAtomic, both_give_the_old_value_of_a_little_endian_word) {
  prepare();
  constexpr std::uint64_t kValue = 0x01020304050607ff;
  for (const RemoteRegion& region : both()) {
    ASSERT_OK(client->compare_swap(region, 56, 0, kValue, {.context = 5}));
    const Completion swapped = next(client);
    EXPECT_EQ(swapped.operation, Operation::kCompareSwap);
    EXPECT_EQ(swapped.context, 5U);
    EXPECT_EQ(swapped.size_bytes, 8U);
    EXPECT_EQ(result_of(client->compare_swap(region, 56, 0, 9)), kValue);
    EXPECT_EQ(word_in(owned, 56), kValue);
    ASSERT_OK(client->fetch_add(region, 56, 1));
    const Completion added = next(client);
    EXPECT_EQ(added.operation, Operation::kFetchAdd);
    EXPECT_EQ(added.old_value, kValue);
    EXPECT_EQ(result_of(client->fetch_add(region, 56, -(kValue + 1))), kValue + 1);
    EXPECT_TRUE(all_are(bytes_in(owned), 0));
  }
}

TEST_P(RemoteAtomic, a_try_is_done_within_the_call_or_not_at_all) {
  prepare();
  const auto if_at_once = [&](std::uint64_t value) {
    return scheme() == "shm" ? std::optional(value) : std::nullopt;
  };
  const std::uint64_t posted = client->posted();
  EXPECT_EQ(client->try_fetch_add(owned.remote(), 8, 5), if_at_once(0));
  EXPECT_FALSE(client->try_fetch_add(alias.remote(), 8, 100));
  EXPECT_EQ(client->try_compare_swap(owned.remote(), 8, 4, 100), if_at_once(5));
  EXPECT_EQ(client->try_compare_swap(owned.remote(), 8, 5, 7), if_at_once(5));
  EXPECT_FALSE(client->try_fetch_add(owned.remote(), 4, 100));
  EXPECT_FALSE(client->try_fetch_add(owned.remote(), 64, 100));
  RemoteRegion forged = owned.remote();
  forged.key.secret ^= 1;
  EXPECT_FALSE(client->try_fetch_add(forged, 8, 100));
  EXPECT_EQ(client->posted(), posted);
  EXPECT_EQ(result_of(client->fetch_add(alias.remote(), 8, 0)), if_at_once(7).value_or(0));
}

TEST_P(RemoteAtomic, a_try_passes_neither_earlier_work_nor_a_withdrawal) {
  prepare();
  const RemoteRegion direct = owned.remote();
  ASSERT_OK(client->read(local.slice(), alias.remote(), 0));
  EXPECT_FALSE(client->try_fetch_add(direct, 0, 1));
  EXPECT_OK(next(client).status);
  ASSERT_OK(client->write(local.slice(), alias.remote(), 0, {.silent = true}));
  EXPECT_FALSE(client->try_fetch_add(direct, 0, 1));
  EXPECT_EQ(result_of(client->fetch_add(direct, 0, 0)), 0U);

  EXPECT_EQ(client->try_fetch_add(direct, 0, 0).has_value(), scheme() == "shm");
  ASSERT_TRUE(withdraw(owned));
  EXPECT_FALSE(client->try_fetch_add(direct, 0, 1));
  EXPECT_EQ(word_in(owned), 0U);
}

TEST_P(RemoteAtomic, a_wrong_post_is_refused_and_starts_nothing) {
  prepare();
  EXPECT_EQ(result_of(client->fetch_add(owned.remote(), 0, 0)), 0U);
  EXPECT_EQ(client->fetch_add(owned.remote(), 4, 1), Errc::kInvalidArgument);
  EXPECT_EQ(client->compare_swap(owned.remote(), 64, 0, 1), Errc::kOutOfRange);
  EXPECT_EQ(client->fetch_add(owned.remote(), UINT64_MAX - 7, 1), Errc::kOutOfRange);
  for (const Access access : {Access::kLocal, Access::kRead, Access::kWrite}) {
    RemoteRegion lesser = owned.remote();
    lesser.access = access;
    EXPECT_EQ(client->fetch_add(lesser, 0, 1), Errc::kAccessDenied);
  }
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
  client->close();
  EXPECT_EQ(client->fetch_add(owned.remote(), 0, 1), Errc::kDisconnected);
}

TEST_P(RemoteAtomic, a_descriptor_that_claims_more_rights_gets_none) {
  const Region inbox = server_node->zeros(8, Access::kWrite);
  RemoteRegion claimed = inbox.remote();
  claimed.access = Access::kReadWrite;
  connect();
  ASSERT_OK(client->fetch_add(claimed, 0, 1));
  EXPECT_TRUE(fails_with(client, Errc::kAccessDenied));
  EXPECT_EQ(word_in(inbox), 0U);
}

TEST_P(RemoteAtomic, a_region_that_starts_at_an_odd_address_ends_the_connection) {
  allocate();
  const Region odd = must(server_node->domain.register_memory(bytes_in(owned).subspan(4),
                                                              {.access = Access::kReadWrite}));
  connect();
  ASSERT_OK(client->fetch_add(odd.remote(), 0, 1));
  EXPECT_TRUE(fails_with(client, Errc::kInvalidArgument, "multiple of 8"));
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
}

TEST_P(RemoteAtomic, posts_before_the_connection_wait_and_silent_ones_free_their_slots) {
  allocate();
  start_connect(client, {.endpoint = {.depth = 4}, .timeout = 30s});
  for (int count = 0; count < 4; ++count) {
    ASSERT_OK(client->fetch_add(owned.remote(), 0, 1, {.silent = true}));
  }
  EXPECT_EQ(client->fetch_add(owned.remote(), 0, 1), Errc::kQueueFull);
  accept(server);
  for (int count = 0; count < 16; ++count) {
    const Post post{.silent = true, .fence = count % 5 == 0};
    ASSERT_OK(when_there_is_room([&] { return client->fetch_add(owned.remote(), 0, 1, post); }));
  }
  const auto look = [&] { return client->fetch_add(owned.remote(), 0, 0); };
  EXPECT_EQ(result_of(when_there_is_room(look)), 20U);
  EXPECT_EQ(client->finished(), 21U);
}

TEST_P(RemoteAtomic, more_than_a_link_holds_take_effect_in_order) {
  allocate();
  constexpr std::uint32_t kCount = 1200;
  connect({.depth = kCount});
  for (const RemoteRegion& region : both()) {
    set_word(owned, 0);
    for (std::uint64_t i = 0; i < kCount; ++i) ASSERT_OK(client->compare_swap(region, 0, i, i + 1));
    for (std::uint64_t i = 0; i < kCount; ++i) ASSERT_EQ(next(client).old_value, i);
  }
}

TEST_P(RemoteAtomic, it_stays_between_the_writes_and_reads_around_it_with_no_fence) {
  prepare();
  const Region source = client_node->zeros(8);
  set_word(source, 100);
  for (const RemoteRegion& plain : both()) {
    for (const RemoteRegion& atomic : both()) {
      ASSERT_OK(client->write(source.slice(), plain, 0, {.silent = true}));
      ASSERT_OK(client->fetch_add(atomic, 0, 1));
      ASSERT_OK(client->read(local.slice(0, 8), plain, 0, {.silent = true}));
      ASSERT_OK(client->fetch_add(atomic, 0, 1));
      ASSERT_OK(client->fetch_add(plain, 0, 1));
      ASSERT_OK(client->fetch_add(atomic, 0, 1));
      ASSERT_OK(client->write(source.slice(), plain, 0, {.silent = true}));
      ASSERT_OK(client->flush());
      for (const std::uint64_t old_value : {100, 101, 102, 103, 0}) {
        EXPECT_EQ(next(client).old_value, old_value);
      }
      EXPECT_EQ(word_in(local), 101U);
      EXPECT_EQ(word_in(owned), 100U);
    }
  }
}

TEST_P(RemoteAtomic, it_does_not_pass_a_long_read_and_a_message_does_not_pass_it) {
  const std::size_t last = (scaled(kOwnedBytes, 80'000) & ~std::size_t{7}) - 8;
  prepare(last + 8);
  std::uint64_t seen = 0;
  server.after_message = [&](Message&) { seen = word_in(owned, last); };
  ASSERT_OK(client->read(local.slice(), alias.remote(), 0, {.silent = true}));
  ASSERT_OK(client->fetch_add(owned.remote(), last, 7, {.silent = true}));
  ASSERT_OK(client->send_active({}, {}, {.silent = true}));
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_EQ(word_in(local, last), 0U);
  EXPECT_EQ(seen, 7U);
}

TEST_P(RemoteAtomic, one_on_a_withdrawn_region_fails_alone_unless_it_is_silent) {
  prepare();
  Region other = server_node->zeros(8, Access::kReadWrite);
  const RemoteRegion gone = other.remote();
  EXPECT_EQ(result_of(client->fetch_add(gone, 0, 3)), 0U);
  ASSERT_TRUE(withdraw(other));
  ASSERT_OK(client->fetch_add(gone, 0, 1));
  ASSERT_OK(client->fetch_add(owned.remote(), 0, 1));
  const Completion denied = next(client);
  EXPECT_EQ(denied.status, Errc::kAccessDenied);
  EXPECT_EQ(denied.old_value, 0U);
  EXPECT_OK(next(client).status);
  ASSERT_TRUE(completes(client, client->flush()));

  ASSERT_OK(client->fetch_add(gone, 0, 1, {.silent = true}));
  ASSERT_OK(client->flush());
  for (int i = 0; i < 2; ++i) EXPECT_EQ(next(client).status, Errc::kAccessDenied);
  EXPECT_EQ(result_of(client->fetch_add(owned.remote(), 0, 1)), 1U);
  EXPECT_EQ(word_in(other), 3U);
}

TEST_P(RemoteAtomic, none_takes_effect_behind_a_silent_change_to_a_withdrawn_region) {
  prepare();
  std::array<std::uint64_t, 1> heap{};
  for (std::size_t round = 0; round < 4; ++round) {
    const RemoteRegion region = both()[round % 2];
    Region data = must(server_node->domain.register_memory(std::as_writable_bytes(std::span(heap)),
                                                           {.access = Access::kReadWrite}));
    const RemoteRegion gone = data.remote();
    ASSERT_OK(client->prepare(gone));
    ASSERT_TRUE(completes(client, client->flush()));
    ASSERT_TRUE(withdraw(data));  // On shm and tcp, the client has not heard of it yet.
    ASSERT_OK(round < 2 ? client->write(local.slice(0, 8), gone, 0, {.silent = true})
                        : client->fetch_add(gone, 0, 1, {.silent = true}));
    ASSERT_OK(client->fetch_add(region, 0, 1));
    ASSERT_OK(client->flush());
    ASSERT_OK(client->compare_swap(region, 0, 0, 1, {.context = 1}));
    Completion done{};
    while (done.context != 1) {
      done = next(client);
      EXPECT_EQ(done.status, Errc::kAccessDenied);
    }
    EXPECT_EQ(result_of(client->fetch_add(region, 0, 0)), 0U);
  }
}

/// A peer, and a worker of the owner's that serves only that peer, for one thread to drive.
class Contender {
 public:
  Contender(const std::string& address, const Domain& owner) : near_(address), far_(owner) {
    buffer = near_.zeros(8);
    const Listener listener = far_.listen(
        address,
        {.on_request = [this](Request request) { must(request.accept(server_)); }, .timeout = 30s});
    client.endpoint = must(
        near_.worker->connect(listener.address(), client, {.timeout = 30s, .key = usual_key()}));
    while (!client.connected && !client.closed) poll();
  }

  /// Waits for the operation, and returns its old value.
  std::uint64_t result_of(Errc posted) {
    while (posted == Errc::kOk && client.completions.empty()) poll();
    if (posted != Errc::kOk || client.completions.front().status != Errc::kOk) {
      throw std::runtime_error("a contender's operation failed");
    }
    return std::exchange(client.completions, {}).front().old_value;
  }

  Recorder client;
  Region buffer;

 private:
  void poll() const {
    if (!near_.worker->poll() && !far_.worker->poll()) std::this_thread::yield();
  }

  Recorder server_;
  Node near_;
  Node far_;
};

class AtomicThreads : public RemoteAtomic {
 protected:
  static constexpr std::size_t kThreads = 4;

  /// Half of the threads go through `alias`.
  void contend(const std::function<void(Contender&, const RemoteRegion&, std::size_t)>& body) {
    allocate();
    std::deque<Contender> contenders;
    while (contenders.size() < kThreads) contenders.emplace_back(GetParam(), server_node->domain);
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (std::size_t index = 0; index < kThreads; ++index) {
      threads.emplace_back([&, index] { body(contenders[index], both()[index % 2], index); });
    }
  }
};
FABRIC_SUITE(AtomicThreads);

TEST_P(AtomicThreads, no_two_peers_get_the_same_old_value) {
  const std::size_t each = scaled(3000, 20);
  std::vector<std::uint64_t> tickets(kThreads * each);
  contend([&](Contender& peer, const RemoteRegion& region, std::size_t index) {
    for (std::uint64_t& ticket : std::span(tickets).subspan(index * each, each)) {
      ticket = peer.result_of(peer.client->fetch_add(region, 0, 1));
    }
  });
  std::vector<std::uint64_t> all(tickets.size());
  std::iota(all.begin(), all.end(), 0);
  std::ranges::sort(tickets);
  EXPECT_TRUE(tickets == all);
  EXPECT_EQ(word_in(owned), tickets.size());
}

TEST_P(AtomicThreads, a_lock_guards_plain_reads_and_writes) {
  const std::size_t each = scaled(300, 5);
  contend([&](Contender& peer, const RemoteRegion& region, std::size_t index) {
    const std::uint64_t name = index + 1;
    for (std::size_t round = 0; round < each; ++round) {
      while (peer.result_of(peer.client->compare_swap(region, 0, 0, name)) != 0) {
        std::this_thread::yield();
      }
      peer.result_of(peer.client->read(peer.buffer.slice(), region, 8));
      set_word(peer.buffer, word_in(peer.buffer) + 1);
      EXPECT_OK(peer.client->write(peer.buffer.slice(), region, 8, {.silent = true}));
      EXPECT_EQ(peer.result_of(peer.client->compare_swap(region, 0, name, 0)), name);
    }
  });
  EXPECT_EQ(word_in(owned, 8), kThreads * each);
}

class AtomicProcesses : public PeerProcessTest {};
FABRIC_SUITE(AtomicProcesses);

TEST_P(AtomicProcesses, two_processes_draw_each_ticket_once) {
  const std::size_t total = 2 * peer_tickets();
  const Region tickets = server_node->zeros(8 + total, Access::kReadWrite);
  const Region mark = client_node->zeros(1);
  mark.data()[0] = std::byte{kPeerFill};
  Recorder far;
  connect(client, far);
  ASSERT_TRUE(start_peer());
  command(Command::kDrawTickets, tickets);
  for (std::size_t count = 0; count < peer_tickets(); ++count) {
    ASSERT_OK(client->fetch_add(tickets.remote(), 0, 1));
    const std::uint64_t ticket = next(client).old_value;
    ASSERT_OK(client->write(mark.slice(), tickets.remote(), 8 + ticket, {.silent = true}));
  }
  EXPECT_TRUE(run_until([&] { return bool{all_are(bytes_in(tickets).subspan(8), kPeerFill)}; }));
  EXPECT_EQ(word_in(tickets), total);
  far->abort();
  EXPECT_TRUE(run_until([&] { return far.closed; }));
}

TEST_P(AtomicProcesses, each_one_on_a_killed_owner_ends_once_and_none_succeeds_after_a_failure) {
  ASSERT_TRUE(start_peer());
  ASSERT_TRUE(completes(server, server->compare_swap(peer_region, 0, 0x5a5a5a5a5a5a5a5a, 1)));
  stop_peer();
  for (int count = 0; count < 8; ++count) ASSERT_OK(server->fetch_add(peer_region, 0, 1));
  kill_peer();
  ASSERT_TRUE(run_until([&] { return server.closed; }));
  ASSERT_EQ(server.completions.size(), 8U);
  bool failed = false;
  for (std::uint64_t count = 0; count < 8; ++count) {
    const Completion& done = server.completions[count];
    failed = failed || done.status != Errc::kOk;
    EXPECT_EQ(done.status != Errc::kOk, failed);
    EXPECT_EQ(done.old_value, failed ? 0 : count + 1);
  }
  EXPECT_TRUE(failed || scheme() != "tcp");
}

}  // namespace
}  // namespace farblock::fabric
