// Kinds of memory, rights and keys, and taking a region back.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "fabric/core/internals.h"
#include "fabric/core/worker.h"
#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/memory/mapping.h"

namespace farblock::fabric {
namespace {

using test::failed_with;
using test::must;

constexpr std::size_t kSize = 20'000;

class Regions : public FabricTest {
 protected:
  void SetUp() override {
    FabricTest::SetUp();
    if (IsSkipped()) return;
    source = client_node->noise(kSize);
    copy = client_node->zeros(kSize);
    connect();
  }

  void expect_write_and_read(Region owned) {
    std::memset(copy.data(), 0, kSize);
    ASSERT_OK(client->write(source.slice(), owned.remote(), 0, {.silent = true}));
    ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
    EXPECT_TRUE(same_bytes(bytes_in(owned), bytes_in(source)));
    EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
    EXPECT_TRUE(withdraw(owned));
  }

  /// A write through `forged`, and a flush after it, both fail, and `owned` stays as it was.
  void expect_write_fails(const Region& owned, const RemoteRegion& forged, Errc code) {
    ASSERT_OK(client->write(source.slice(), forged, 0, {.silent = true}));
    const Errc flush = client->flush();  // The write may have failed already.
    EXPECT_TRUE(fails_with(client, code));
    EXPECT_TRUE(flush == Errc::kOk ? !client.completions.empty() : flush == Errc::kDisconnected);
    EXPECT_TRUE(flush == Errc::kOk || client.completions.size() == 1);
    for (const Completion& completion : client.completions) EXPECT_EQ(completion.status, code);
    EXPECT_TRUE(all_are(bytes_in(owned), 0));
  }

  Region source;
  Region copy;
};
FABRIC_SUITE(Regions);

TEST_P(Regions, heap_and_stack_memory_can_be_owned_and_used) {
  const RegionOptions options{.access = Access::kReadWrite};
  std::vector<std::byte> heap(kSize + 1);
  std::array<std::byte, kSize> stack{};
  expect_write_and_read(
      must(server_node->domain.register_memory(std::span(heap).subspan(1), options)));
  copy = must(client_node->domain.register_memory(stack));
  expect_write_and_read(server_node->zeros(kSize, Access::kReadWrite));
  EXPECT_TRUE(withdraw(copy));
  copy = client_node->zeros(kSize);
  stack = {};
  expect_write_and_read(must(server_node->domain.register_memory(stack, options)));
}

TEST_P(Regions, part_of_a_shared_file_is_reached_at_its_offset) {
  constexpr std::size_t kOffset = 5000;
  os::Fd file = must(os::create_sealed_memory("test", 3 * kSize));
  const auto whole =
      must(os::Mapping::of_file(file.get(), 0, 3 * kSize, os::Protection::kReadWrite));
  Region owned = must(server_node->domain.register_memory(
      whole.bytes().subspan(kOffset, kSize),
      {.access = Access::kReadWrite, .fd = file.get(), .fd_offset_bytes = kOffset}));
  file.reset();
  expect_write_and_read(std::move(owned));
  EXPECT_TRUE(all_are(whole.bytes().first(kOffset), 0));
  EXPECT_TRUE(all_are(whole.bytes().subspan(kOffset + kSize), 0));
}

TEST_P(Regions, a_wrong_offset_or_a_private_mapping_still_gives_the_right_data) {
  const os::Fd file = must(os::create_sealed_memory("test", 3 * kSize));
  const auto shared = must(os::Mapping::of_file(file.get(), 0, kSize, os::Protection::kReadWrite));
  expect_write_and_read(must(server_node->domain.register_memory(
      shared.bytes(), {.access = Access::kReadWrite, .fd = file.get(), .fd_offset_bytes = 4096})));

  std::memset(shared.data(), 0, kSize);
  void* const start = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE, file.get(), 0);
  ASSERT_NE(start, MAP_FAILED);
  expect_write_and_read(must(server_node->domain.register_memory(
      {static_cast<std::byte*>(start), kSize}, {.access = Access::kReadWrite, .fd = file.get()})));
  EXPECT_TRUE(all_are(shared.bytes(), 0));
  munmap(start, kSize);
}

TEST_P(Regions, a_wrong_offset_or_a_private_mapping_cannot_be_persistent) {
  const test::Scratch scratch;
  const Region mapped =
      must(server_node->domain.map_file(scratch.path("file"), kSize, Access::kWrite));
  if (!mapped.remote().persistent) GTEST_SKIP() << "the temporary folder is not on stable storage";
  const os::Fd file(open(scratch.path("file").c_str(), O_RDWR));
  const auto offer = [&](std::span<std::byte> memory, std::uint64_t offset_bytes) {
    return server_node->domain.register_memory(
        memory, {.fd = file.get(), .fd_offset_bytes = offset_bytes, .persistent = true});
  };
  void* const start = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE, file.get(), 0);
  ASSERT_NE(start, MAP_FAILED);
  EXPECT_TRUE(failed_with(offer({static_cast<std::byte*>(start), kSize}, 0), Errc::kInvalidArgument,
                          "MAP_SHARED"));
  munmap(start, kSize);
  EXPECT_TRUE(
      failed_with(offer(bytes_in(mapped), 4096), Errc::kInvalidArgument, "fd_offset_bytes"));
  EXPECT_OK(offer(bytes_in(mapped).subspan(4096), 4096));
}

TEST_P(Regions, a_mapped_file_gets_the_writes_and_is_persistent_unless_in_ram) {
  const test::Scratch in_ram("/dev/shm");
  const std::string path = in_ram.path("file");
  Region owned = must(server_node->domain.map_file(path, kSize, Access::kReadWrite));
  EXPECT_FALSE(owned.remote().persistent);
  expect_write_and_read(std::move(owned));
  const Region longer = must(server_node->domain.map_file(path, 2 * kSize, Access::kRead));
  EXPECT_TRUE(same_bytes(bytes_in(longer).first(kSize), bytes_in(source)));
  EXPECT_TRUE(all_are(bytes_in(longer).subspan(kSize), 0));
}

TEST_P(Regions, a_persistent_flush_of_a_file_completes_after_the_writes) {
  const test::Scratch scratch;
  const Region owned =
      must(server_node->domain.map_file(scratch.path("file"), kSize, Access::kWrite));
  if (!owned.remote().persistent) GTEST_SKIP() << "the temporary folder is not on stable storage";
  ASSERT_OK(client->write(source.slice(), owned.remote(), 0, {.silent = true}));
  EXPECT_EQ(client->flush_persistent(owned.remote(), 1, kSize), Errc::kOutOfRange);
  ASSERT_TRUE(completes(client, client->flush_persistent(owned.remote(), 1, kSize - 1)));
  const os::Fd file(open(scratch.path("file").c_str(), O_RDONLY));
  ASSERT_EQ(read(file.get(), copy.data(), kSize), static_cast<ssize_t>(kSize));
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
}

TEST_P(Regions, read_only_memory_can_be_read_by_a_peer_and_written_from) {
  const auto memory = must(os::Mapping::anonymous(kSize));
  std::memcpy(memory.data(), source.data(), kSize);
  ASSERT_EQ(mprotect(memory.data(), kSize, PROT_READ), 0);
  Region owned =
      must(server_node->domain.register_memory(memory.bytes(), {.access = Access::kRead}));
  ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
  EXPECT_TRUE(same_bytes(bytes_in(copy), memory.bytes()));
  EXPECT_TRUE(withdraw(owned));

  source = must(client_node->domain.register_memory(memory.bytes()));
  expect_write_and_read(server_node->zeros(kSize, Access::kReadWrite));
  EXPECT_TRUE(withdraw(source));
}

TEST_P(Regions, a_right_that_the_memory_itself_lacks_is_refused) {
  const std::size_t page_bytes = os::page_bytes();
  const auto memory = must(os::Mapping::anonymous(3 * page_bytes));
  const auto offer = [&](Access access) {
    return server_node->domain.register_memory(memory.bytes(), {.access = access});
  };
  ASSERT_EQ(mprotect(memory.data() + page_bytes, page_bytes, PROT_READ), 0);
  EXPECT_TRUE(test::failed_with(offer(Access::kWrite), Errc::kInvalidArgument, "PROT_WRITE"));
  EXPECT_OK(offer(Access::kRead));
  ASSERT_EQ(mprotect(memory.data() + page_bytes, page_bytes, PROT_NONE), 0);
  EXPECT_TRUE(test::failed_with(offer(Access::kRead), Errc::kInvalidArgument, "PROT_READ"));
}

TEST_P(Regions, a_descriptor_survives_its_journey_and_junk_is_refused) {
  const Region owned = server_node->zeros(kSize, Access::kWrite);
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
  const RemoteRegion::Descriptor descriptor = owned.remote().serialize();
  const RemoteRegion parsed = must(RemoteRegion::parse(descriptor));
  EXPECT_EQ(parsed.size_bytes, kSize);
  EXPECT_EQ(parsed.access, Access::kWrite);
  EXPECT_TRUE(completes(client, client->write(source.slice(), parsed, 0)));
  EXPECT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(
      failed_with(RemoteRegion::parse(Bytes(descriptor).first(31)), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(RemoteRegion::parse(test::random_bytes(32, 1)), Errc::kInvalidArgument));
  EXPECT_TRUE(failed_with(server_node->domain.allocate(0), Errc::kInvalidArgument));
}

TEST_P(Regions, a_missing_right_is_refused_at_the_post) {
  const Region readable = server_node->zeros(kSize, Access::kRead);
  const Region writable = server_node->zeros(kSize, Access::kWrite);
  const Region local = server_node->zeros(kSize);
  EXPECT_EQ(client->write(source.slice(), readable.remote(), 0), Errc::kAccessDenied);
  EXPECT_EQ(client->atomic_write(1, readable.remote(), 0), Errc::kAccessDenied);
  EXPECT_EQ(client->read(copy.slice(), writable.remote(), 0), Errc::kAccessDenied);
  EXPECT_EQ(client->read(copy.slice(), local.remote(), 0), Errc::kAccessDenied);
  EXPECT_TRUE(completes(client, client->read(copy.slice(), readable.remote(), 0)));
}

TEST_P(Regions, a_descriptor_that_claims_more_rights_gets_none) {
  const Region owned = server_node->zeros(kSize, Access::kRead);
  RemoteRegion forged = owned.remote();
  forged.access = Access::kReadWrite;
  expect_write_fails(owned, forged, Errc::kAccessDenied);
}

TEST_P(Regions, a_descriptor_that_claims_more_bytes_gets_none) {
  const Region owned = server_node->zeros(kSize - 1, Access::kReadWrite);
  RemoteRegion forged = owned.remote();
  forged.size_bytes = kSize;
  expect_write_fails(owned, forged, Errc::kOutOfRange);
}

TEST_P(Regions, a_wrong_secret_is_denied_even_when_the_right_one_is_cached) {
  const Region owned = server_node->zeros(kSize, Access::kReadWrite);
  ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
  RemoteRegion forged = owned.remote();
  ++forged.key.secret;
  expect_write_fails(owned, forged, Errc::kAccessDenied);
}

TEST_P(Regions, the_key_of_another_domain_is_denied) {
  const Region owned = client_node->zeros(kSize, Access::kReadWrite);
  expect_write_fails(owned, owned.remote(), Errc::kAccessDenied);
}

TEST_P(Regions, after_a_failure_nothing_later_succeeds) {
  const Region owned = server_node->zeros(kSize, Access::kReadWrite);
  RemoteRegion forged = owned.remote();
  ++forged.key.id;
  ASSERT_OK(client->read(copy.slice(), owned.remote(), 0, {.context = 0}));
  ASSERT_OK(client->write(source.slice(), forged, 0, {.context = 1, .silent = true}));
  ASSERT_OK(client->write(source.slice(), owned.remote(), 0, {.context = 2, .silent = true}));
  ASSERT_OK(client->send_active({}, {}, {.context = 3}));
  ASSERT_TRUE(fails_with(client, Errc::kAccessDenied));
  ASSERT_TRUE(run_until([&] { return server.closed; }));
  ASSERT_EQ(client.completions.size(), 4U);
  for (std::size_t i = 0; i < 4; ++i) {
    EXPECT_EQ(client.completions[i].context, i);
    EXPECT_EQ(client.completions[i].status == Errc::kOk, i == 0);
  }
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
  EXPECT_TRUE(server.messages.empty());
}

TEST_P(Regions, many_come_and_go_on_one_connection) {
  for (std::size_t round = 0; round < scaled(8); ++round) {
    std::vector<Region> regions;
    for (std::size_t i = 0; i < scaled(100, 20); ++i) {
      regions.push_back(server_node->zeros(64, Access::kWrite));
      ASSERT_OK(client->write(source.slice(i, 64), regions[i].remote(), 0, {.silent = true}));
    }
    ASSERT_TRUE(completes(client, client->flush()));
    for (std::size_t i = 0; i < regions.size(); ++i) {
      ASSERT_TRUE(same_bytes(bytes_in(regions[i]), bytes_in(source).subspan(i, 64)));
      ASSERT_TRUE(withdraw(regions[i]));
    }
  }
  if (client->limits().one_sided) {
    EXPECT_EQ(client_node->worker->counters().writes, scaled(8) * scaled(100, 20));
  }
}

TEST_P(Regions, live_workers_count_in_different_shards_however_many_have_come_and_gone) {
  const auto shard_of = [](Worker& worker) {
    return detail::Internals::state(worker)->argument_store.shard;
  };
  for (std::size_t i = 0; i < 20; ++i) {
    const Node other(server_node->domain);
    EXPECT_NE(shard_of(*other.worker), shard_of(*server_node->worker));
    EXPECT_NE(shard_of(*other.worker), detail::kCallersShard);
  }
}

TEST_P(Regions, a_borrowed_region_cannot_be_withdrawn_until_it_is_given_back) {
  Region owned = server_node->noise(kSize, Access::kRead);
  const RemoteRegion remote = owned.remote();
  ASSERT_OK(client->prepare(remote));
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_EQ(client->borrow(remote, 0, kSize, Access::kWrite), nullptr);
  EXPECT_EQ(client->borrow(remote, 1, kSize, Access::kRead), nullptr);
  const std::byte* borrowed = client->borrow(remote, 10, 100, Access::kRead);
  ASSERT_EQ(borrowed != nullptr, scheme() == "shm");
  if (borrowed == nullptr) return;

  ASSERT_NE(client->borrow(remote, 0, 1, Access::kRead), nullptr);
  EXPECT_EQ(owned.withdraw(), Errc::kBusy);
  EXPECT_EQ(client->borrow(remote, 0, 1, Access::kRead), nullptr);
  EXPECT_OK(client->give_back(remote));
  settle();
  EXPECT_EQ(owned.withdraw(), Errc::kBusy);
  EXPECT_TRUE(same_bytes({borrowed, 100}, bytes_in(owned).subspan(10, 100)));
  EXPECT_OK(client->give_back(remote));
  EXPECT_OK(owned.withdraw());
}

}  // namespace
}  // namespace farblock::fabric
