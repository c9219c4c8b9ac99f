// Batches: their data, their checks and their order.
#include <cstring>

#include "fabric/allocations.h"
#include "fabric/batch_rig.h"
#include "os/clock.h"

namespace farblock::fabric {
namespace {

class Batches : public BatchTest {
 protected:
  /// Moves `ranges`, and checks every byte of the regions, also those that must not change.
  void expect_exact(Operation operation, std::span<const BatchRange> ranges,
                    std::initializer_list<const Region*> regions) {
    std::vector<std::vector<std::byte>> expected;
    for (const Region* region : regions) {
      auto& bytes = expected.emplace_back(region->data(), region->data() + region->size_bytes());
      for (const BatchRange& each : ranges) {
        std::byte* from = each.local.data;
        std::byte* to = remote_bytes(each).data();
        if (operation == Operation::kRead) std::swap(from, to);
        const auto offset_bytes =
            reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(region->data());
        if (offset_bytes >= bytes.size()) continue;
        std::memcpy(&bytes[offset_bytes], from, each.local.size_bytes);
      }
    }
    ASSERT_TRUE(moves(operation, ranges));
    auto wanted = expected.begin();
    for (const Region* region : regions) EXPECT_TRUE(same_bytes(bytes_in(*region), *wanted++));
  }
};
FABRIC_SUITE(Batches);

TEST_P(Batches, scattered_pages_move_and_nothing_else_does) {
  connect({.depth = 2});
  for (const Operation operation : kBothWays) {
    const Region local = client_node->noise(100 * kPageBytes);
    const Region owned = server_node->noise(100 * kPageBytes, Access::kReadWrite);
    const auto ranges = scatter(local, owned, 100);
    expect_exact(operation, std::span(ranges).first(67), {&local, &owned});
  }
}

TEST_P(Batches, ranges_of_any_size_and_alignment_mix_regions_that_are_direct_and_framed) {
  constexpr std::size_t kSlots = 96;
  constexpr std::size_t kSlotBytes = 20'000;
  connect();
  for (const Operation operation : kBothWays) {
    const std::array locals = {client_node->noise(kSlots * kSlotBytes),
                               client_node->noise(kSlots * kSlotBytes)};
    const std::array owned = {heap_region(kSlots * kSlotBytes),
                              server_node->noise(kSlots * kSlotBytes, Access::kReadWrite),
                              server_node->noise(kSlots * kSlotBytes, Access::kReadWrite)};
    std::vector<BatchRange> ranges;
    for (const std::size_t slot : shuffled(kSlots)) {
      const std::size_t i = ranges.size();
      // The region changes with each range at first, and then only now and again.
      const Region& region = owned[(i < kSlots / 4 ? i : i / 9) % owned.size()];
      const std::size_t size_bytes = random_() % (i % 16 == 0 ? 70 : kSlotBytes - 64);
      ranges.push_back(range(locals[random_() % 2], i * kSlotBytes + random_() % 64, region,
                             slot * kSlotBytes + random_() % 64, size_bytes));
    }
    expect_exact(operation, ranges, {&locals[0], &locals[1], &owned[0], &owned[1], &owned[2]});
  }
}

TEST_P(Batches, neighbours_are_joined_and_a_range_may_be_larger_than_any_frame) {
  constexpr std::size_t kPages = 300;
  connect();
  for (const Operation operation : kBothWays) {
    const Region local = client_node->noise((2 * kPages + 2) * kPageBytes);
    const Region direct = server_node->noise(local.size_bytes(), Access::kReadWrite);
    const Region framed = heap_region(local.size_bytes());
    std::vector<BatchRange> ranges;
    for (std::size_t page = 0; page < 2 * kPages; ++page) {
      const std::size_t at = page * kPageBytes;
      ranges.push_back(range(local, at, page < kPages ? direct : framed, at, kPageBytes));
    }
    // The first follows its neighbour only here, and the second only at the owner.
    ranges.push_back(range(local, 2 * kPages * kPageBytes, framed, 0, 100));
    ranges.push_back(range(local, (2 * kPages + 1) * kPageBytes, framed, 100, 100));
    expect_exact(operation, ranges, {&local, &direct, &framed});

    const std::uint64_t before = client_node->worker->counters().work_requests;
    ASSERT_TRUE(moves(operation, std::span(ranges).first(kPages)));
    EXPECT_LT(client_node->worker->counters().work_requests - before, kPages * 2 / 3);
  }
}

TEST_P(Batches, an_empty_batch_completes_and_as_a_read_proves_earlier_writes) {
  const Region local = client_node->noise(kPageBytes);
  const Region owned = heap_region(kPageBytes);
  connect();
  const std::array empty_ranges = {range(local, 0, owned, 0, 0),
                                   range(local, kPageBytes, owned, kPageBytes, 0)};
  for (const Operation operation : kBothWays) {
    expect_exact(operation, {}, {&local, &owned});
    expect_exact(operation, empty_ranges, {&local, &owned});
  }
  ASSERT_OK(client->write(local.slice(), owned.remote(), 0, {.silent = true}));
  ASSERT_TRUE(completes(client, client->read_batch({})));
  EXPECT_TRUE(same_bytes(bytes_in(owned), bytes_in(local)));
}

TEST_P(Batches, the_largest_batch_moves_and_a_larger_one_is_refused) {
  const std::size_t count = scaled(kMaxBatchRanges, 5000);
  connect({.depth = 2});
  for (const Operation operation : kBothWays) {
    const Region local = client_node->noise(count * 8);
    for (const Region& owned :
         {server_node->noise(count * 8, Access::kReadWrite), heap_region(count * 8)}) {
      auto ranges = scatter(local, owned, count, 8);
      ASSERT_TRUE(moves(operation, ranges));
      ranges.resize(kMaxBatchRanges + 1, ranges.front());
      EXPECT_EQ(post(operation, ranges), Errc::kInvalidArgument);
    }
  }
}

// An owner ends the connection if it has to queue 131072 answers.
TEST_P(Batches, many_long_batches_do_not_ask_the_owner_for_everything_at_once) {
  const std::size_t count = scaled(kMaxBatchRanges, 5000);
  const Region local = client_node->zeros(count * 8);
  const Region owned = heap_region(count * 8);
  const auto ranges = scatter(local, owned, count, 8);
  connect();
  ASSERT_TRUE(moves(Operation::kRead, std::span(ranges).first(1)));
  const std::uint64_t before = client_node->worker->counters().work_requests;
  for (std::uint64_t i = 0; i < 3; ++i) ASSERT_OK(client->read_batch(ranges, {.context = i}));
  if (scheme() == "tcp") {
    EXPECT_LE(client_node->worker->counters().work_requests - before, 4096U);
  }
  for (std::uint64_t i = 0; i < 3; ++i) expect_next(i, Errc::kOk);
  EXPECT_TRUE(both_ends_agree(ranges));
}

TEST_P(Batches, one_bad_range_starts_nothing) {
  const Region local = client_node->noise(8 * kPageBytes);
  const Region owned = server_node->zeros(8 * kPageBytes, Access::kReadWrite);
  const Region closed = server_node->zeros(kPageBytes, Access::kLocal);
  const std::vector before(local.data(), local.data() + local.size_bytes());
  const Slice stale = client_node->zeros(8).slice();
  std::array<std::byte, 8> unregistered{};
  connect();
  std::vector ranges = scatter(local, owned, 8);
  const BatchRange good = range(local, 0, owned, 0, 8);
  const std::vector<std::pair<BatchRange, Errc>> cases = {
      {range(local, 0, owned, owned.size_bytes() - 7, 8), Errc::kOutOfRange},
      {range(local, 0, owned, owned.size_bytes() + 1, 0), Errc::kOutOfRange},
      {range(local, 0, owned, UINT64_MAX - 3, 8), Errc::kOutOfRange},
      {range(local, 0, closed, 0, 8), Errc::kAccessDenied},
      {range(local, local.size_bytes() - 7, owned, 0, 8), Errc::kInvalidArgument},
      {range(owned, 0, owned, 0, 8), Errc::kInvalidArgument},  // Of another domain.
      {{stale, good.region, 0}, Errc::kInvalidArgument},
      {{std::span(unregistered), good.region, 0}, Errc::kInvalidArgument},
      {{good.local, nullptr, 0}, Errc::kInvalidArgument}};
  for (const auto& [bad, status] : cases) {
    ranges.back() = bad;
    for (const Operation operation : kBothWays) EXPECT_EQ(post(operation, ranges), status);
  }
  EXPECT_EQ(client->posted(), 0U);
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
  EXPECT_TRUE(same_bytes(bytes_in(local), before));
}

TEST_P(Batches, a_range_that_only_the_owner_knows_to_be_bad_starts_nothing_either) {
  const Region local = client_node->noise(4 * kPageBytes);
  const Region owned = server_node->zeros(4 * kPageBytes, Access::kReadWrite);
  const Region small = server_node->zeros(8, Access::kReadWrite);
  RemoteRegion forged = small.remote();
  forged.size_bytes = kPageBytes;
  std::vector ranges = scatter(local, owned, 4);
  ranges.push_back({local.slice(0, 9), &forged, 0});
  connect();
  ASSERT_OK(client->write_batch(ranges, {.context = 1}));
  EXPECT_TRUE(fails_with(client, Errc::kOutOfRange, "descriptor"));
  expect_next(1, Errc::kOutOfRange);
  ASSERT_TRUE(run_until([&] { return server.closed; }));
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
}

TEST_P(Batches, a_batch_takes_one_slot_and_copies_its_list_even_before_the_connection_is_made) {
  const Region local = client_node->noise(8 * kPageBytes);
  const Region owned = server_node->zeros(8 * kPageBytes, Access::kWrite);
  const auto ranges = scatter(local, owned, 8);
  start_connect(client, {.endpoint = {.depth = 2}, .timeout = std::chrono::seconds(30)});
  {
    const auto remote = std::make_unique<RemoteRegion>(owned.remote());
    std::vector list = ranges;
    for (BatchRange& each : list) each.region = remote.get();
    ASSERT_OK(client->write_batch(list, {.silent = true}));
    std::ranges::fill(list, BatchRange{});
    *remote = {};
  }
  ASSERT_OK(client->flush({.context = 1}));
  EXPECT_EQ(client->write_batch(ranges), Errc::kQueueFull);
  accept(server);
  expect_next(1, Errc::kOk);
  EXPECT_EQ(client->finished(), 2U);
  EXPECT_TRUE(both_ends_agree(ranges));
}

TEST_P(Batches, batches_keep_their_place_among_other_operations) {
  const Region source = client_node->noise(64 * kPageBytes);
  const Region copy = client_node->zeros(source.size_bytes());
  const Region direct = server_node->zeros(source.size_bytes(), Access::kReadWrite);
  const Region framed = heap_region(source.size_bytes());
  std::vector<BatchRange> writes;
  std::vector<BatchRange> reads;
  for (const std::size_t page : shuffled(64)) {
    const Region& owned = page % 3 == 0 ? framed : direct;
    writes.push_back(range(source, page * kPageBytes, owned, page * kPageBytes, kPageBytes));
    reads.push_back(range(copy, page * kPageBytes, owned, page * kPageBytes, kPageBytes));
  }
  connect();
  server.after_message = [&](Message&) { EXPECT_TRUE(both_ends_agree(writes)); };
  ASSERT_OK(client->write_batch(writes, {.context = 1}));
  ASSERT_OK(client->send_active({}, {}, {.context = 2}));
  ASSERT_OK(client->read_batch(std::span(reads).first(30), {.silent = true}));
  ASSERT_OK(
      client->read(reads[30].local, *reads[30].region, reads[30].offset_bytes, {.context = 3}));
  ASSERT_OK(client->read_batch(std::span(reads).subspan(31), {.context = 4}));
  for (std::uint64_t context = 1; context <= 4; ++context) expect_next(context, Errc::kOk);
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
  EXPECT_TRUE(run_until([&] { return server.messages.size() == 1; }));
  EXPECT_TRUE(client.completions.empty());
}

TEST_P(Batches, a_fenced_batch_overwrites_nothing_before_an_earlier_one_has_read_it) {
  constexpr std::size_t kPages = 256;
  const Region fresh = client_node->noise(kPages * kPageBytes);
  const Region copy = client_node->zeros(fresh.size_bytes());
  connect();
  for (const Region& owned : {server_node->noise(fresh.size_bytes(), Access::kReadWrite),
                              heap_region(fresh.size_bytes())}) {
    const std::vector old(owned.data(), owned.data() + owned.size_bytes());
    std::vector<BatchRange> reads;
    for (const std::size_t page : shuffled(kPages)) {
      reads.push_back(range(copy, page * kPageBytes, owned, page * kPageBytes, kPageBytes));
    }
    const auto writes = scatter(fresh, owned, kPages);
    ASSERT_OK(client->read_batch(reads, {.silent = true}));
    ASSERT_OK(client->write_batch(writes, {.silent = true, .fence = true}));
    ASSERT_TRUE(completes(client, client->flush()));
    EXPECT_TRUE(same_bytes(bytes_in(copy), old));
    EXPECT_TRUE(both_ends_agree(writes));
  }
}

TEST_P(Batches, they_do_not_allocate_in_the_steady_state) {
  struct Counter : Handler {
    void on_completion(Endpoint& /*endpoint*/, const Completion& completion) override {
      successes += completion.status == Errc::kOk ? 1 : 0;
    }
    std::size_t successes = 0;
  } counter;
  const Region local = client_node->noise(16 * kPageBytes);
  const Region direct = server_node->zeros(local.size_bytes(), Access::kReadWrite);
  const Region framed = heap_region(local.size_bytes());
  std::vector ranges = scatter(local, direct, 16);
  for (std::size_t page = 0; page < 3; ++page) {
    ranges.push_back(range(local, page * kPageBytes, framed, 2 * page * kPageBytes, kPageBytes));
  }
  connect();
  client->set_handler(counter);
  const auto round = [&] {
    const std::size_t goal = counter.successes + 1;
    // One at a time, so that no queue can be longer than it was in the first rounds.
    if (post(kBothWays[goal % 2], ranges) != Errc::kOk) return false;
    const TimePoint deadline = os::now() + std::chrono::seconds(30);
    while (counter.successes != goal && os::now() < deadline) {
      for (Worker* worker : polled) worker->poll();
    }
    return counter.successes == goal;
  };
  for (int i = 0; i < 6; ++i) ASSERT_TRUE(round());
  const std::size_t before = allocations();
  for (std::size_t i = 0; i < scaled(100, 4); ++i) ASSERT_TRUE(round());
  EXPECT_EQ(allocations(), before);
  client->set_handler(client);
}

}  // namespace
}  // namespace farblock::fabric
