// Batches that meet a withdrawal, a lost peer, memory that goes away, or wrong answers.
#include <sys/mman.h>
#include <unistd.h>

#include "fabric/batch_rig.h"
#include "fabric/core/connection.h"
#include "fabric/peer_process.h"
#include "os/memory/mapping.h"

namespace farblock::fabric {
namespace {

using test::must;

class BatchFailures : public BatchTest {
 protected:
  /// More ranges than an owner is asked for at once, or than any link queues.
  static constexpr std::size_t kManyRanges = 10'000;

  /// Leaves the client with the region's remote key.
  void prepare(const Region& owned) {
    const Region byte = client_node->zeros(1);
    ASSERT_TRUE(completes(client, client->read(byte.slice(), owned.remote(), 0)));
  }

  [[nodiscard]] bool frames_reach_the_heap() const {
    return scheme() == "shm" || scheme() == "tcp";
  }
};
FABRIC_SUITE(BatchFailures);

TEST_P(BatchFailures, a_withdrawn_region_fails_the_whole_batch_and_the_connection_goes_on) {
  const Region local = client_node->noise(4 * kPageBytes);
  const Region kept = server_node->zeros(4 * kPageBytes, Access::kReadWrite);
  Region gone = server_node->zeros(kPageBytes, Access::kReadWrite);
  std::vector ranges = scatter(local, kept, 4);
  ranges.push_back(range(local, 0, gone, 0, kPageBytes));
  connect();
  prepare(gone);
  ASSERT_TRUE(withdraw(gone));
  ASSERT_TRUE(completes(client, client->flush()));
  ASSERT_OK(client->read_batch(ranges, {.context = 1}));
  ASSERT_OK(client->write_batch(ranges, {.context = 2, .silent = true}));
  ASSERT_OK(client->flush({.context = 3}));
  for (std::uint64_t context = 1; context <= 3; ++context)
    expect_next(context, Errc::kAccessDenied);
  EXPECT_TRUE(all_are(bytes_in(kept), 0));
  EXPECT_FALSE(all_are(bytes_in(local).first(kPageBytes), 0));
  EXPECT_TRUE(moves(Operation::kWrite, std::span(ranges).first(4)));
}

TEST_P(BatchFailures, a_withdrawal_in_the_middle_of_a_batch_is_reported_and_frees_the_region) {
  if (!frames_reach_the_heap()) GTEST_SKIP() << "a withdrawal waits for the peer here";
  const Region local = client_node->noise(kManyRanges * 8);
  const Region kept = heap_region(local.size_bytes());
  connect();
  prepare(kept);
  for (const Operation operation : kBothWays) {
    Region gone = heap_region(local.size_bytes());
    prepare(gone);
    std::vector ranges = scatter(local, kept, kManyRanges, 8);
    const RemoteRegion remote = gone.remote();
    for (std::size_t i = 0; i < kManyRanges; i += 2) ranges[i].region = &remote;
    ASSERT_OK(post(operation, ranges, {.context = 1, .silent = true}));
    ASSERT_OK(client->flush({.context = 2}));
    // The owner serves a part, and the client hears nothing before the withdrawal.
    client_node->worker->submit();
    ASSERT_TRUE(test::eventually([&] { return server_node->worker->poll(); }));
    // It is busy if an answer is waiting to be sent, or a payload has arrived in part.
    const bool withdrawn_at_once = gone.withdraw() == Errc::kOk;
    const std::vector frozen(gone.data(), gone.data() + gone.size_bytes());
    Completion done = next(client);
    // On tcp, all of a write can have been sent by then, and even have arrived.
    if (operation == Operation::kRead || scheme() != "tcp") {
      EXPECT_EQ(done.context, 1U);
      EXPECT_EQ(done.status, Errc::kAccessDenied);
    }
    if (done.context == 1) done = next(client);
    if (done.status == Errc::kOk) {
      EXPECT_EQ(operation, Operation::kWrite);
      const BatchRange& last = ranges[kManyRanges - 2];
      EXPECT_TRUE(same_bytes(bytes_in(gone).subspan(last.offset_bytes, 8), {last.local.data, 8}));
    }
    ASSERT_TRUE(withdraw(gone));
    if (withdrawn_at_once) {
      EXPECT_TRUE(same_bytes(bytes_in(gone), frozen));
    }
    EXPECT_TRUE(moves(operation, scatter(local, kept, kManyRanges, 8)));
  }
}

TEST_P(BatchFailures, a_batch_keeps_each_of_its_local_regions_busy_and_in_place) {
  Region first = client_node->noise(kPageBytes);
  Region second = client_node->noise(kPageBytes);
  const Region owned = server_node->zeros(2 * kPageBytes, Access::kWrite);
  const std::array ranges = {range(first, 0, owned, 0, kPageBytes),
                             range(second, 0, owned, kPageBytes, kPageBytes)};
  const std::vector expected(second.data(), second.data() + kPageBytes);
  connect();
  ASSERT_OK(client->write_batch(ranges, {.silent = true}));  // It waits for the remote key.
  EXPECT_EQ(first.withdraw(), Errc::kBusy);
  second = {};
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_OK(first.withdraw());
  EXPECT_TRUE(same_bytes(bytes_in(owned).first(kPageBytes), bytes_in(first)));
  EXPECT_TRUE(same_bytes(bytes_in(owned).last(kPageBytes), expected));
}

TEST_P(BatchFailures, the_callers_own_memory_is_left_alone_once_its_region_is_destroyed) {
  const Region local = client_node->zeros(kPageBytes);
  const Region owned = server_node->noise(2 * kPageBytes, Access::kRead);
  connect();
  {
    const auto memory = must(os::Mapping::anonymous(kPageBytes));
    const Region own = must(client_node->domain.register_memory(memory.bytes()));
    const std::array ranges = {range(local, 0, owned, 0, kPageBytes),
                               range(own, 0, owned, kPageBytes, kPageBytes)};
    ASSERT_OK(client->read_batch(ranges, {.context = 1}));
  }
  EXPECT_TRUE(fails_with(client, Errc::kInvalidArgument, "a Region was destroyed"));
  expect_next(1, Errc::kInvalidArgument);
}

TEST_P(BatchFailures, an_abort_ends_each_batch_once_and_frees_its_memory) {
  Region local = client_node->zeros(kManyRanges * 8);
  const Region owned = heap_region(local.size_bytes());
  const auto ranges = scatter(local, owned, kManyRanges, 8);
  connect();
  prepare(owned);
  ASSERT_OK(client->read_batch(ranges, {.context = 1}));
  ASSERT_OK(client->write_batch(ranges, {.context = 2, .silent = true}));
  client_node->worker->submit();
  client->abort();
  EXPECT_EQ(client->read_batch(ranges), Errc::kDisconnected);
  expect_next(1, Errc::kCancelled);
  expect_next(2, Errc::kCancelled);
  ASSERT_TRUE(run_until([&] { return client.closed && server.closed; }));
  EXPECT_TRUE(client.completions.empty());
  EXPECT_OK(local.withdraw());
}

TEST_P(BatchFailures, a_page_of_the_owners_that_is_missing_fails_the_batch) {
  if (scheme() != "shm") GTEST_SKIP() << "only shm maps the owner's file";
  ASSERT_OK(os::install_bus_guard());
  const Region local = client_node->noise(8 * kPageBytes);
  for (const Operation operation : kBothWays) {
    const os::Fd file(memfd_create("shrinking", MFD_CLOEXEC));
    ASSERT_EQ(ftruncate(file.get(), 8 * kPageBytes), 0);
    const auto memory =
        must(os::Mapping::of_peer(file.get(), 0, 8 * kPageBytes, os::Protection::kReadWrite));
    const Region owned = must(server_node->domain.register_memory(
        memory.bytes(), {.access = Access::kReadWrite, .fd = file.get()}));
    client = {};
    server = {};
    connect();
    prepare(owned);
    ASSERT_EQ(ftruncate(file.get(), 0), 0);
    ASSERT_OK(post(operation, scatter(local, owned, 8), {.context = 1}));
    EXPECT_TRUE(fails_with(client, Errc::kIo, "has shrunk"));
    expect_next(1, Errc::kIo);
    ASSERT_TRUE(run_until([&] { return server.closed; }));
  }
}

TEST_P(BatchFailures, an_answer_that_fits_no_awaited_range_ends_the_connection) {
  if (!frames_reach_the_heap()) GTEST_SKIP() << "a device answers the reads here";
  struct Answer {
    wire::Type type;
    std::uint32_t token;
    std::size_t size_bytes;
    int times = 1;
  };
  // The batch is the endpoint's second operation.
  constexpr std::uint32_t kBatch = 1;
  constexpr std::uint32_t kFirstRange = kBatch + detail::kMaxDepth;
  using enum wire::Type;
  const Region local = client_node->zeros(3 * kPageBytes);
  const Region owned = heap_region(local.size_bytes());
  const std::array ranges = {range(local, 0, owned, 0, 100), range(local, 200, owned, 300, 100)};
  const std::vector<std::byte> filler(kPageBytes, std::byte{1});
  for (const Answer& answer : {Answer{kReadData, kFirstRange, 101},
                               {kReadData, kFirstRange, 0},
                               {kReadData, kFirstRange, 100, 2},
                               {kReadData, kFirstRange + 1, 100},
                               {kReadData, kFirstRange + 2 * detail::kMaxDepth, 100},
                               {kReadData, kBatch, 100},
                               {kDenied, kFirstRange, 0, 2},
                               {kDenied, kBatch, 0},
                               {kFlushed, kFirstRange, 0}}) {
    client = {};
    server = {};
    connect();
    prepare(owned);
    const Slice payload(filler.data(), answer.size_bytes);
    const wire::Prefix prefix{.type = answer.type, .value = answer.token};
    for (int i = 0; i < answer.times; ++i) {
      static_cast<detail::Connection*>(server.endpoint)
          ->send_frame(detail::kNoWork, {bytes_of(prefix),
                                         {},
                                         {&payload, answer.size_bytes != 0 ? 1U : 0U},
                                         answer.size_bytes});
    }
    ASSERT_OK(client->read_batch(ranges));
    EXPECT_TRUE(fails_with(client, Errc::kProtocol, "malformed")) << answer.token;
    EXPECT_NE(next(client).status, Errc::kOk);
    EXPECT_TRUE(all_are(bytes_in(local).subspan(100), 0));
    ASSERT_TRUE(run_until([&] { return server.closed; }));
  }
}

class BatchToProcess : public PeerProcessTest {};
FABRIC_SUITE(BatchToProcess);

TEST_P(BatchToProcess, a_killed_peer_fails_a_batch_that_waits_for_it) {
  Region local = server_node->zeros(kPeerRegionBytes);
  ASSERT_TRUE(start_peer());
  std::vector<BatchRange> ranges;
  for (std::size_t at = 0; at < kPeerRegionBytes; at += 1024) {
    ranges.push_back({local.slice(at, 1024), &peer_region, kPeerRegionBytes - 1024 - at});
  }
  ASSERT_TRUE(completes(server, server->read_batch(ranges)));
  EXPECT_TRUE(all_are(bytes_in(local), kPeerFill));
  stop_peer();
  // Even on a one-sided link, the fence needs the peer's answer.
  ASSERT_OK(server->write_batch(ranges, {.context = 1}));
  ASSERT_OK(server->read_batch(ranges, {.context = 2, .fence = true}));
  server_node->worker->poll();
  kill_peer();
  ASSERT_TRUE(fails_with(server, Errc::kDisconnected));
  ASSERT_EQ(server.completions.size(), 2U);
  EXPECT_EQ(server.completions[1].context, 2U);
  EXPECT_EQ(server.completions[1].status, Errc::kDisconnected);
  EXPECT_OK(local.withdraw());
}

}  // namespace
}  // namespace farblock::fabric
