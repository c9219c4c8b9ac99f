// Writes from a region that allows late reads, whose pages tcp hands to the kernel with no copy.
#include "fabric/core/zero_copy_send.h"

#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "fabric/fixture.h"
#include "os/text/units.h"

namespace farblock::fabric {
namespace {

class ZeroCopySend : public FabricTest {
 protected:
  // More than a socket takes.
  static constexpr std::size_t kFloodBytes = 16 * kMiB;

  void SetUp() override {
    std::signal(SIGPIPE, SIG_IGN);
    FabricTest::SetUp();
    source = client_node->noise(kFloodBytes);
    allow_zero_copy_send(source);
  }

  /// A connection whose client has the key of `owned`.
  struct Pair {
    Recorder near;
    Recorder far;
    Region owned;
  };
  Pair& add_pair() {
    Pair& pair = pairs.emplace_back();
    pair.owned = server_node->zeros(kFloodBytes, Access::kWrite);
    connect(pair.near, pair.far);
    EXPECT_OK(pair.near->write(source.slice(0, 1), pair.owned.remote(), 0, {.silent = true}));
    EXPECT_TRUE(completes(pair.near, pair.near->flush()));
    return pair;
  }

  /// More connections than there are pipes fill their sockets; `leaving` of them then abort.
  void flood(std::size_t leaving) {
    for (int i = 0; i < 6; ++i) add_pair();
    polled = {client_node->worker.get()};
    for (Pair& pair : pairs) {
      ASSERT_OK(pair.near->write(source.slice(), pair.owned.remote(), 0, {.silent = true}));
    }
    settle();
    polled.push_back(server_node->worker.get());
    for (Pair& pair : pairs) {
      if (leaving != 0) {
        --leaving;
        pair.near->abort();
        continue;
      }
      ASSERT_TRUE(completes(pair.near, pair.near->flush()));
      EXPECT_TRUE(same_bytes(bytes_in(pair.owned), bytes_in(source)));
    }
  }

  /// Whether the peer gets what `from` holds after the write of it has completed.
  bool arrives_changed(const Region& from) {
    constexpr std::size_t kBytes = 60 * kKiB;
    Pair& pair = add_pair();
    polled = {client_node->worker.get()};
    EXPECT_TRUE(
        completes(pair.near, pair.near->write(from.slice(0, kBytes), pair.owned.remote(), 0)));
    std::ranges::fill(bytes_in(from).first(kBytes), std::byte{7});
    polled.push_back(server_node->worker.get());
    EXPECT_TRUE(completes(pair.near, pair.near->flush()));
    return all_are(bytes_in(pair.owned).first(kBytes), 7);
  }

  void TearDown() override {
    for (Pair& pair : pairs) {
      if (pair.near.endpoint != nullptr) pair.near->abort();
    }
    EXPECT_TRUE(run_until([&] {
      return std::ranges::all_of(pairs,
                                 [](Pair& pair) { return pair.near.closed && pair.far.closed; });
    }));
  }

  Region source;
  std::list<Pair> pairs;
};
FABRIC_SUITE_ON(ZeroCopySend, tcp_addresses());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ZeroCopySend);

TEST_P(ZeroCopySend, only_a_region_that_allows_it_is_read_late_and_never_through_tls) {
  EXPECT_EQ(arrives_changed(source), !usual_key());
  EXPECT_FALSE(arrives_changed(client_node->noise(kMiB)));
}

TEST_P(ZeroCopySend, lent_and_copied_payloads_keep_their_order) {
  const Region copied = client_node->noise(kMiB);
  Pair& pair = add_pair();
  std::vector<std::byte> expected(pair.owned.data(), pair.owned.data() + kMiB);
  const std::vector<std::byte> dice = test::random_bytes(3000, 1);
  for (std::size_t i = 0; i < dice.size(); i += 3) {
    const auto roll = [&](int which) { return std::to_integer<std::size_t>(dice[i + which]); };
    const Slice part = (roll(0) < 20 ? copied : source).slice(i, 1 + roll(1) * roll(1));
    const std::size_t at = roll(2) * 3001;
    std::copy_n(part.data, part.size_bytes, expected.data() + at);
    ASSERT_OK(when_there_is_room(
        [&] { return pair.near->write(part, pair.owned.remote(), at, {.silent = true}); }));
    if (i % 60 != 57) continue;
    ASSERT_TRUE(completes(pair.near, when_there_is_room([&] { return pair.near->flush(); })));
    ASSERT_TRUE(same_bytes(bytes_in(pair.owned).first(kMiB), expected));
  }
}

TEST_P(ZeroCopySend, the_first_writes_of_a_long_batch_complete_before_the_last_is_sent) {
  Pair& pair = add_pair();
  constexpr std::size_t kWrites = 48;
  for (std::size_t i = 0; i < kWrites; ++i) {
    ASSERT_OK(pair.near->write(source.slice(0, kMiB), pair.owned.remote(), 0));
  }
  ASSERT_TRUE(run_until([&] { return pair.near.completions.size() >= kWrites / 2; }));
  EXPECT_LT(pair.near.completions.size(), kWrites);
}

TEST_P(ZeroCopySend, full_sockets_that_outnumber_the_pipes_lose_nothing) { flood(0); }

TEST_P(ZeroCopySend, what_a_closed_connection_left_in_a_pipe_reaches_no_other) {
  flood(4);
  EXPECT_EQ(arrives_changed(source), !usual_key());
}

TEST_P(ZeroCopySend, pages_are_copied_where_seccomp_forbids_vmsplice) {
  test::with_calls_failing({SYS_vmsplice}, EPERM, [&] { flood(0); });
}

TEST_P(ZeroCopySend, pages_are_copied_where_seccomp_forbids_splice) {
  test::with_calls_failing({SYS_splice}, ENOSYS, [&] { flood(0); });
}

}  // namespace
}  // namespace farblock::fabric
