// Reads, writes and flushes, and the order that they keep.
#include <cstring>

#include "fabric/fixture.h"
#include "os/bytes.h"
#include "os/text/units.h"

namespace farblock::fabric {
namespace {

using test::must;

constexpr Post kSilent{.silent = true};

class OneSided : public FabricTest {
 protected:
  /// Noise in `source`, zeros in `copy` and at the owner.
  void prepare(std::size_t size_bytes, const EndpointOptions& options = {}) {
    source = client_node->noise(size_bytes);
    copy = client_node->zeros(size_bytes);
    owned = server_node->zeros(size_bytes, Access::kReadWrite);
    remote = owned.remote();
    connect(options);
  }

  Region source;
  Region copy;
  Region owned;
  RemoteRegion remote;
};
FABRIC_SUITE(OneSided);

TEST_P(OneSided, every_size_is_written_and_read_back_at_an_odd_offset) {
  const std::size_t largest = scaled(5 * kMiB, kMiB) + 1;
  prepare(largest + 16);
  for (const std::size_t size : std::initializer_list<std::size_t>{0, 1, 8, 63, 1025, 4096, 8191,
                                                                   8193, 65536, 65537, largest}) {
    SCOPED_TRACE(size);
    ASSERT_OK(client->write(source.slice(5, size), remote, 3, {.context = 1}));
    ASSERT_OK(client->read(copy.slice(1, size), remote, 3, {.context = 2}));
    const Completion written = next(client);
    const Completion read = next(client);
    ASSERT_OK(written.status);
    ASSERT_OK(read.status);
    EXPECT_EQ(written.operation, Operation::kWrite);
    EXPECT_EQ(read.operation, Operation::kRead);
    const Bytes expected = bytes_in(source).subspan(5, size);
    EXPECT_TRUE(same_bytes(bytes_in(owned).subspan(3, size), expected));
    EXPECT_TRUE(same_bytes(bytes_in(copy).subspan(1, size), expected));
    EXPECT_TRUE(all_are(bytes_in(owned).first(3), 0));
    EXPECT_TRUE(all_are(bytes_in(owned).subspan(3 + size, 8), 0));
    EXPECT_TRUE(all_are(bytes_in(copy).subspan(1 + size, 8), 0));
  }
}

TEST_P(OneSided, slices_are_gathered_and_scattered) {
  prepare(kMaxSlices * 5000);
  for (const std::size_t piece : {1U, 5000U}) {
    std::vector<Slice> from;
    std::vector<Slice> to;
    for (std::size_t i = kMaxSlices; i-- > 0;) {
      const std::size_t size = i == 7 ? 0 : piece;
      from.push_back(source.slice(i * piece, size));
      to.push_back(copy.slice(i * piece, size));
    }
    std::memset(source.data() + 7 * piece, 0, piece);
    ASSERT_OK(client->write(from, remote, 0, kSilent));
    ASSERT_TRUE(completes(client, client->read(to, remote, 0)));
    const std::size_t total = kMaxSlices * piece;
    EXPECT_TRUE(
        same_bytes(bytes_in(owned).first(piece), bytes_in(source).first(total).last(piece)));
    EXPECT_TRUE(same_bytes(bytes_in(copy).first(total), bytes_in(source).first(total)));
    from.push_back(from.back());
    EXPECT_EQ(client->write(from, remote, 0), Errc::kInvalidArgument);
  }
}

TEST_P(OneSided, all_kinds_complete_once_and_in_posting_order) {
  prepare(128 * kKiB);
  const std::size_t count = scaled(1200, 60);
  for (std::size_t i = 0; i < count; ++i) {
    const Post post{.context = i};
    const std::size_t size = i % 5 == 0 ? 70'000 : 64;
    ASSERT_OK(when_there_is_room([&] {
      switch (i % 6) {
        case 0: return client->read(copy.slice(0, size), remote, 0, post);
        case 1: return client->send_active({}, source.slice(0, 2000), post);
        case 2: return client->write(source.slice(0, size), remote, 0, post);
        case 3: return client->flush(post);
        case 4: return client->write_with_immediate(source.slice(0, 8), remote, 0, 1, post);
        default: return client->atomic_write(i, remote, 8, post);
      }
    }));
  }
  constexpr Operation kKinds[] = {Operation::kRead,  Operation::kSend,  Operation::kWrite,
                                  Operation::kFlush, Operation::kWrite, Operation::kAtomicWrite};
  for (std::size_t i = 0; i < count; ++i) {
    const Completion completion = next(client);
    ASSERT_OK(completion.status);
    ASSERT_EQ(completion.context, i);
    ASSERT_EQ(completion.operation, kKinds[i % 6]);
  }
  settle();
  EXPECT_TRUE(client.completions.empty());
}

TEST_P(OneSided, a_million_silent_writes_overflow_nothing_and_a_flush_proves_them) {
  constexpr std::size_t kWords = 1024;
  prepare(kWords * 8, {.depth = 64});
  const std::size_t count = scaled(1'000'000, 2 * kWords);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t offset = i % kWords * 8;
    const auto post = [&] {
      return client->write(source.slice(offset, 8), remote, offset, kSilent);
    };
    if (post() != Errc::kOk) {
      ASSERT_OK(when_there_is_room(post));
    }
  }
  ASSERT_TRUE(completes(client, when_there_is_room([&] { return client->flush(); })));
  EXPECT_TRUE(client.completions.empty());
  EXPECT_EQ(client->posted(), count + 1);
  EXPECT_EQ(client->finished(), count + 1);
  EXPECT_TRUE(same_bytes(bytes_in(owned), bytes_in(source)));
}

TEST_P(OneSided, a_silent_write_frees_its_buffer_with_no_later_post) {
  prepare(300'000);
  const std::vector<std::byte> sent(source.data(), source.data() + source.size_bytes());
  ASSERT_OK(client->write(source.slice(), remote, 0, kSilent));
  ASSERT_TRUE(run_until([&] { return client->finished() == 1; }));
  std::memset(source.data(), 0xee, source.size_bytes());
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(same_bytes(bytes_in(owned), sent));
}

TEST_P(OneSided, a_message_or_an_immediate_arrives_after_earlier_writes_are_visible) {
  constexpr std::size_t kPart = 100'000;
  prepare(3 * kPart);
  const auto expect_visible = [&](std::size_t size) {
    EXPECT_TRUE(same_bytes(bytes_in(owned).first(size), bytes_in(source).first(size)));
  };
  server.after_message = [&](Message&) { expect_visible(kPart); };
  server.after_immediate = [&] { expect_visible(3 * kPart); };
  ASSERT_OK(client->write(source.slice(0, kPart), remote, 0, kSilent));
  ASSERT_OK(client->send_active({}, {}, kSilent));
  ASSERT_OK(client->write(source.slice(kPart, kPart), remote, kPart, kSilent));
  ASSERT_OK(client->write_with_immediate(source.slice(2 * kPart, kPart), remote, 2 * kPart,
                                         0xfedcba98, kSilent));
  ASSERT_OK(client->write_with_immediate({}, remote, 0, 0, kSilent));
  ASSERT_TRUE(run_until([&] { return server.immediates.size() == 2; }));
  EXPECT_EQ(server.messages.size(), 1U);
  EXPECT_EQ(server.immediates[0].value, 0xfedcba98);
  EXPECT_EQ(server.immediates[0].size_bytes, kPart);
  EXPECT_EQ(server.immediates[1].value, 0U);
  EXPECT_EQ(server.immediates[1].size_bytes, 0U);
}

TEST_P(OneSided, a_fenced_write_waits_for_an_earlier_read) {
  prepare(300'000);
  const Region second = server_node->zeros(300'000, Access::kReadWrite);
  std::memcpy(owned.data(), source.data(), owned.size_bytes());
  // It passes on what the read brings, and the next overwrites what the read takes.
  const Region zeros = client_node->zeros(300'000);
  ASSERT_OK(client->read(copy.slice(), remote, 0, kSilent));
  ASSERT_OK(client->write(copy.slice(), second.remote(), 0, {.silent = true, .fence = true}));
  ASSERT_OK(client->write(zeros.slice(), remote, 0, {.silent = true, .fence = true}));
  ASSERT_TRUE(completes(client, client->flush()));
  EXPECT_TRUE(same_bytes(bytes_in(second), bytes_in(source)));
  EXPECT_TRUE(all_are(bytes_in(owned), 0));
}

TEST_P(OneSided, an_atomic_write_lands_little_endian_after_earlier_writes) {
  prepare(200'000);
  // The data's region has no descriptor and the tail's has, so on shm they take different paths.
  std::vector<std::byte> heap(200'000);
  Region data = must(server_node->domain.register_memory(heap, {.access = Access::kWrite}));
  ASSERT_OK(client->write(source.slice(), data.remote(), 0, kSilent));
  ASSERT_OK(client->atomic_write(0x0807060504030201, remote, 16));
  const auto* word = reinterpret_cast<const std::uint64_t*>(owned.data() + 16);
  ASSERT_TRUE(run_until([&] { return __atomic_load_n(word, __ATOMIC_ACQUIRE) != 0; }));
  EXPECT_TRUE(same_bytes(heap, bytes_in(source)));
  EXPECT_EQ(text_of(bytes_in(owned).subspan(16, 8)), "\1\2\3\4\5\6\7\10");
  EXPECT_OK(next(client).status);
  EXPECT_EQ(client->atomic_write(1, remote, 12), Errc::kInvalidArgument);
  EXPECT_TRUE(withdraw(data));
}

TEST_P(OneSided, a_persistent_flush_needs_memory_that_can_persist) {
  prepare(8192);
  EXPECT_FALSE(remote.persistent);
  EXPECT_EQ(client->flush_persistent(remote, 0, 8192), Errc::kUnsupported);
  EXPECT_TRUE(
      test::failed_with(server_node->domain.register_memory(bytes_in(owned), {.persistent = true}),
                        Errc::kUnsupported));
  ASSERT_TRUE(completes(client, client->flush()));
  remote.persistent = true;
  ASSERT_OK(client->flush_persistent(remote, 0, 8192));
  EXPECT_EQ(next(client).status, Errc::kUnsupported);
}

TEST_P(OneSided, bad_ranges_and_slices_are_refused_and_the_connection_goes_on) {
  prepare(100);
  const Region foreign = server_node->zeros(8);
  const Slice eight = source.slice(0, 8);
  std::uint64_t unregistered = 0;
  EXPECT_EQ(client->write(eight, remote, 93), Errc::kOutOfRange);
  EXPECT_EQ(client->read(eight, remote, ~std::uint64_t{0} - 3), Errc::kOutOfRange);
  EXPECT_EQ(client->atomic_write(1, remote, 96), Errc::kOutOfRange);
  EXPECT_EQ(client->write(source.slice(93, 8), remote, 0), Errc::kInvalidArgument);
  EXPECT_EQ(client->send(source.slice(101, 0)), Errc::kInvalidArgument);
  EXPECT_EQ(client->send(Slice(source.data(), kMaxTransferBytes + 1)), Errc::kInvalidArgument);
  EXPECT_EQ(client->read(Slice(&unregistered, 8), remote, 0), Errc::kInvalidArgument);
  EXPECT_EQ(client->write(foreign.slice(), remote, 0), Errc::kInvalidArgument);
  EXPECT_EQ(client->posted(), 0U);
  EXPECT_TRUE(completes(client, client->write(eight, remote, 92)));
}

TEST_P(OneSided, where_it_is_declared_they_need_no_poll_by_the_owner) {
  prepare(4096);
  ASSERT_OK(client->prepare(remote));
  ASSERT_TRUE(completes(client, client->flush()));
  polled = {client_node->worker.get()};
  ASSERT_OK(client->write(source.slice(), remote, 0, kSilent));
  ASSERT_OK(client->read(copy.slice(), remote, 0));
  if (client->limits().one_sided) {
    ASSERT_TRUE(run_until([&] { return !client.completions.empty(); }));
  } else {
    settle();
    EXPECT_TRUE(client.completions.empty());
  }
  polled.push_back(server_node->worker.get());
  EXPECT_OK(next(client).status);
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
}

TEST_P(OneSided, a_batch_is_counted_and_shares_its_doorbells) {
  prepare(4096);
  ASSERT_TRUE(completes(client, client->read(copy.slice(), remote, 0)));
  const Counters before = client_node->worker->counters();
  for (int i = 0; i < 16; ++i) ASSERT_OK(client->write(source.slice(0, 2048), remote, 0, kSilent));
  client_node->worker->submit();
  ASSERT_TRUE(run_until([&] { return client->finished() == 17; }));
  const Counters after = client_node->worker->counters();
  EXPECT_GE(after.work_requests - before.work_requests, 16U);
  EXPECT_EQ(after.writes - before.writes, client->limits().one_sided ? 16U : 0U);
  EXPECT_EQ(after.reads, before.reads);
  EXPECT_GE(after.doorbells - before.doorbells, 1U);
  // UCP has no call that hands over several operations.
  if (scheme() != "ucx") {
    EXPECT_LE(after.doorbells - before.doorbells, 4U);
  }
  const bool copies = scheme() == "shm" || (scheme() == "ucx" && !client->limits().one_sided);
  EXPECT_EQ(after.copied_bytes - before.copied_bytes, copies ? 16U * 2048 : 0U);
}

TEST_P(OneSided, a_peer_that_keeps_reading_does_not_starve_the_owners_own_posts) {
  constexpr std::size_t kWindow = 32;
  std::vector<std::byte> heap(scaled(kMiB, 64 * kKiB));
  owned = must(server_node->domain.register_memory(heap, {.access = Access::kRead}));
  copy = client_node->zeros(heap.size());
  connect();
  const auto read = [&] { EXPECT_OK(client->read(copy.slice(), owned.remote(), 0)); };
  client.after_completion = [&](const Completion&) { read(); };
  for (std::size_t i = 0; i < kWindow; ++i) read();
  ASSERT_TRUE(run_until([&] { return client.completions.size() >= kWindow; }));

  client.completions.clear();
  ASSERT_OK(server->send_active({}));
  run_until([&] { return !client.messages.empty() || client.completions.size() > 4 * kWindow; });
  EXPECT_EQ(client.messages.size(), 1U);
  client.after_completion = nullptr;
  client->close();
  ASSERT_TRUE(run_until([&] { return client.closed && server.closed; }));
  EXPECT_TRUE(withdraw(owned));
}

}  // namespace
}  // namespace farblock::fabric
