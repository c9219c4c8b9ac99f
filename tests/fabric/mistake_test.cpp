// Ordinary mistakes of a caller, each of which gives an error or the right data.
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/clock.h"
#include "os/memory/mapping.h"

namespace farblock::fabric {
namespace {

using test::failed_with;
using test::must;

constexpr std::size_t kBufferSize = 200'000;

class Mistakes : public FabricTest {
 protected:
  void SetUp() override {
    FabricTest::SetUp();
    owned = server_node->zeros(kBufferSize, Access::kReadWrite);
    connect();
  }

  void expect_refused(const Slice& slice) {
    EXPECT_EQ(client->write(slice, owned.remote(), 0), Errc::kInvalidArgument);
    EXPECT_EQ(client->read(slice, owned.remote(), 0), Errc::kInvalidArgument);
    EXPECT_EQ(client->send(slice), Errc::kInvalidArgument);
    EXPECT_EQ(client->send_active({}, slice), Errc::kInvalidArgument);
    EXPECT_EQ(client->receive(slice), Errc::kInvalidArgument);
    EXPECT_EQ(client_node->worker->receive_tagged(0, 0, slice), Errc::kInvalidArgument);
  }

  Region owned;
};
FABRIC_SUITE(Mistakes);

TEST_P(Mistakes, a_region_that_is_destroyed_under_its_write_still_gives_its_bytes) {
  Region source = client_node->noise(kBufferSize);
  const std::vector<std::byte> expected(source.data(), source.data() + kBufferSize);
  // It waits for the region's key.
  ASSERT_OK(client->write(source.slice(), owned.remote(), 0, {.silent = true}));
  source = {};
  const Region unrelated = client_node->noise(kBufferSize);
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(same_bytes(bytes_in(owned), expected));
}

TEST_P(Mistakes, a_region_that_is_destroyed_under_its_receive_goes_when_that_has_ended) {
  Region buffer = client_node->zeros(kBufferSize);
  std::byte* const start = buffer.data();
  ASSERT_OK(client->receive(buffer.slice()));
  buffer = {};
  const Region unrelated = client_node->zeros(kBufferSize);
  ASSERT_TRUE(completes(server, server->send({"message", 7})));
  EXPECT_OK(next(client).status);
  EXPECT_TRUE(all_are(bytes_in(unrelated), 0));
  EXPECT_TRUE(run_until([&] { return msync(start, kBufferSize, MS_ASYNC) != 0; }))
      << "it stays mapped";
}

TEST_P(Mistakes, the_callers_own_memory_is_left_alone_once_its_region_is_destroyed) {
  {
    const auto memory = must(os::Mapping::anonymous(kBufferSize));
    std::memset(memory.data(), 1, kBufferSize);
    Region source = must(client_node->domain.register_memory(memory.bytes()));
    ASSERT_OK(client->write(source.slice(), owned.remote(), 0));
    EXPECT_EQ(source.withdraw(), Errc::kBusy);
  }
  const Region unrelated = client_node->noise(kBufferSize);
  EXPECT_TRUE(fails_with(client, Errc::kInvalidArgument, "a Region was destroyed"));
  EXPECT_EQ(next(client).status, Errc::kInvalidArgument);
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
}

TEST_P(Mistakes, a_peers_read_gets_nothing_that_was_put_there_after_the_region_was_destroyed) {
  if (scheme() != "shm" && scheme() != "tcp") GTEST_SKIP() << "no worker serves this read";
  // More than the link holds, so that the read is still being served.
  std::vector<std::byte> heap(std::size_t{64} << 20, std::byte{1});
  const Region copy = client_node->zeros(heap.size());
  Region region = must(server_node->domain.register_memory(heap, {.access = Access::kRead}));
  ASSERT_OK(client->read(copy.slice(), region.remote(), 0));
  ASSERT_TRUE(run_until([&] { return *copy.data() == std::byte{1}; }));
  region = {};
  std::memset(heap.data(), 2, heap.size());
  EXPECT_NE(next(client).status, Errc::kOk);
  EXPECT_EQ(std::memchr(copy.data(), 2, copy.size_bytes()), nullptr);
  EXPECT_TRUE(fails_with(server, Errc::kInvalidArgument, "a Region was destroyed"));
}

TEST_P(Mistakes, destroying_a_region_in_use_waits_for_the_poll_of_another_thread) {
  std::vector<std::byte> heap(8);
  Region region = must(client_node->domain.register_memory(heap));
  ASSERT_OK(client->receive(region.slice()));
  std::atomic<bool> polling = false;
  std::atomic<bool> task_ended = false;
  client_node->worker->post([&] {
    polling = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    task_ended = true;
  });
  std::jthread poller([&] { client_node->worker->poll(); });
  ASSERT_TRUE(test::eventually([&] { return polling.load(); }));
  const TimePoint start = os::now();
  region = {};
  EXPECT_TRUE(task_ended || os::now() - start >= std::chrono::seconds(1));
  poller.join();
  EXPECT_TRUE(fails_with(client, Errc::kInvalidArgument, "a Region was destroyed"));
}

TEST_P(Mistakes, a_slice_of_a_destroyed_or_moved_from_region_is_refused) {
  const Slice stale = client_node->zeros(kBufferSize).slice();
  Region region = client_node->zeros(kBufferSize);
  expect_refused(stale);

  const Slice earlier = region.slice();
  const Region moved = std::move(region);
  expect_refused(region.slice());  // NOLINT(bugprone-use-after-move)
  expect_refused(region.slice(0, 8));
  EXPECT_TRUE(completes(client, client->read(earlier, owned.remote(), 0)));
}

TEST_P(Mistakes, a_length_or_an_offset_is_never_cut_to_32_bits) {
  constexpr std::size_t kLarge = (std::size_t{1} << 32) + 8;
  const Region small = client_node->zeros(8);
  EXPECT_EQ(client->read(small.slice(0, kLarge), owned.remote(), 0), Errc::kInvalidArgument);
  EXPECT_EQ(client->write(small.slice(), owned.remote(), kLarge), Errc::kOutOfRange);

  void* const start = mmap(nullptr, kLarge, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(start, MAP_FAILED);
  ASSERT_OK(server->receive(owned.slice()));
  ASSERT_TRUE(completes(client, client->send({start, kLarge})));
  const Completion cut = next(server);
  EXPECT_EQ(cut.status, Errc::kTruncated);
  EXPECT_EQ(cut.size_bytes, kLarge);

  ASSERT_TRUE(completes(server, server->send({"more than eight", 15})));
  ASSERT_TRUE(completes(client, client->receive({start, kLarge})));
  EXPECT_STREQ(static_cast<const char*>(start), "more than eight");
  munmap(start, kLarge);
}

TEST_P(Mistakes, a_child_of_fork_gets_errors_at_once_and_leaves_its_parent_unharmed) {
  const Region source = client_node->noise(kBufferSize);
  const Region copy = client_node->zeros(kBufferSize);
  ASSERT_TRUE(completes(client, client->write(source.slice(), owned.remote(), 0)));
  ASSERT_TRUE(completes(client, client->flush()));
  ASSERT_OK(client->receive(copy.slice(), 5));
  EXPECT_TRUE(holds_in_a_child([&] {
    bool right = client->write(copy.slice(), owned.remote(), 0) == Errc::kDisconnected &&
                 !client->connected() &&
                 failed_with(client_node->domain.allocate(8), Errc::kDisconnected, "fork()") &&
                 !Worker::create(client_node->domain);
    client_node->worker->wait(std::chrono::hours(1));
    right = right && client.closed && failed_with(*client.error, Errc::kDisconnected, "fork()") &&
            client.completions.size() == 1 && client.completions[0].status == Errc::kDisconnected;
    std::memset(owned.data(), 0, kBufferSize);
    owned = {};
    listener.reset();
    server_node.reset();
    client_node.reset();
    return right;
  }));
  ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
  ASSERT_OK(server->send({"x", 1}));
  EXPECT_EQ(next(client).context, 5U);

  Recorder near;
  Recorder far;
  connect(near, far);
  near->close();
  EXPECT_TRUE(run_until([&] { return near.closed && far.closed; }));
}

}  // namespace
}  // namespace farblock::fabric
