// What only the verbs provider does, on a real or software device.
// FARBLOCK_TEST_LISTEN names its address, such as rdma://192.0.2.1:0.
#include <sys/mman.h>

#include <fstream>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/fixture.h"
#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"

namespace farblock::fabric {
namespace {

using test::failed_with;
using test::must;

class VerbsDevice : public FabricTest {};
FABRIC_SUITE(VerbsDevice);

TEST_P(VerbsDevice, a_write_and_a_message_share_a_doorbell_and_a_completion) {
  connect();
  const Region source = client_node->noise(4096);
  const Region target = server_node->zeros(4096, Access::kWrite);
  ASSERT_TRUE(completes(client, client->write(source.slice(), target.remote(), 0)));
  const Counters before = client_node->worker->counters();
  ASSERT_OK(client->write(source.slice(), target.remote(), 0, {.silent = true}));
  ASSERT_TRUE(completes(client, client->send_active(bytes_of_text("done"))));
  const Counters after = client_node->worker->counters();
  EXPECT_EQ(after.work_requests - before.work_requests, 2U);
  EXPECT_EQ(after.writes - before.writes, 1U);
  EXPECT_EQ(after.doorbells - before.doorbells, 1U);
  EXPECT_EQ(after.signalled - before.signalled, 1U);
  EXPECT_EQ(after.copied_bytes, before.copied_bytes);
}

TEST_P(VerbsDevice, atomics_share_a_doorbell_and_need_no_work_from_the_owner) {
  connect();
  const Region counter = server_node->zeros(8, Access::kReadWrite);
  ASSERT_TRUE(completes(client, client->fetch_add(counter.remote(), 0, 1)));
  const Counters before = client_node->worker->counters();
  if (before.writes == 0) GTEST_SKIP() << "this device has no atomics";
  polled = {client_node->worker.get()};
  for (int count = 0; count < 40; ++count) ASSERT_OK(client->fetch_add(counter.remote(), 0, 1));
  for (std::uint64_t count = 1; count <= 40; ++count) EXPECT_EQ(next(client).old_value, count);
  const Counters after = client_node->worker->counters();
  EXPECT_EQ(after.doorbells - before.doorbells, 1U);
  EXPECT_EQ(after.signalled - before.signalled, 1U);
}

TEST_P(VerbsDevice, a_batch_takes_one_doorbell_and_one_completion_and_no_copy) {
  constexpr std::size_t kRanges = 60;
  connect();
  const Region local = client_node->noise(kRanges * 512);
  const Region target = server_node->zeros(kRanges * 1024, Access::kWrite);
  const RemoteRegion remote = target.remote();
  std::vector<BatchRange> ranges(kRanges);
  for (std::size_t i = 0; i < kRanges; ++i) {
    ranges[i] = {local.slice(i * 512, 512), &remote, i * 1024};
  }
  ASSERT_TRUE(completes(client, client->write(local.slice(0, 1), remote, 0)));
  const Counters before = client_node->worker->counters();
  ASSERT_TRUE(completes(client, client->write_batch(ranges)));
  const Counters after = client_node->worker->counters();
  EXPECT_EQ(after.writes - before.writes, kRanges);
  EXPECT_EQ(after.doorbells - before.doorbells, 1U);
  EXPECT_EQ(after.signalled - before.signalled, 1U);
  EXPECT_EQ(after.copied_bytes, before.copied_bytes);
}

TEST_P(VerbsDevice, the_owner_does_the_atomics_of_a_region_with_relaxed_ordering) {
  Recorder near;
  Recorder far;
  const Node relaxed(must(Domain::open(GetParam(), {.relaxed_ordering = true})));
  const Region counter = relaxed.zeros(8, Access::kReadWrite);
  const Listener own = relaxed.listen(
      GetParam(), {.on_request = [&](Request request) { must(request.accept(far)); }});
  const Node peer(GetParam());
  polled = {peer.worker.get(), relaxed.worker.get()};
  near.endpoint = must(peer.worker->connect(
      own.address(), near, {.timeout = std::chrono::seconds(30), .key = usual_key()}));
  ASSERT_TRUE(completes(near, near->fetch_add(counter.remote(), 0, 7)));
  EXPECT_EQ(counter.data()[0], std::byte{7});
  EXPECT_EQ(peer.worker->counters().writes, 0U);
}

TEST_P(VerbsDevice, a_split_write_reports_its_whole_size_with_its_immediate) {
  connect();
  const Region source = client_node->noise(kMaxSlices * 100);
  const Region target = server_node->zeros(source.size_bytes(), Access::kReadWrite);
  const Region back = client_node->zeros(source.size_bytes());
  std::vector<Slice> from;
  std::vector<Slice> to;
  for (std::size_t index = 0; index < kMaxSlices; ++index) {
    from.push_back(source.slice(index * 100, 100));
    to.push_back(back.slice(index * 100, 100));
  }
  ASSERT_TRUE(completes(client, client->write_with_immediate(from, target.remote(), 0, 77)));
  ASSERT_TRUE(run_until([&] { return !server.immediates.empty(); }));
  EXPECT_EQ(server.immediates[0].value, 77U);
  EXPECT_EQ(server.immediates[0].size_bytes, source.size_bytes());
  EXPECT_GT(client_node->worker->counters().writes, 1U);
  ASSERT_TRUE(completes(client, client->read(to, target.remote(), 0)));
  EXPECT_TRUE(same_bytes(bytes_in(back), bytes_in(source)));
}

// The processor would copy the write inline, and on iWARP the read out of its staging buffer.
TEST_P(VerbsDevice, small_transfers_leave_the_memory_of_a_destroyed_region_alone) {
  const Region owned = server_node->zeros(8, Access::kReadWrite);
  const Region kept = client_node->zeros(8);
  std::array<Recorder, 2> near;
  std::array<Recorder, 2> far;
  for (const bool is_read : {false, true}) {
    Recorder& end = near[is_read ? 1 : 0];
    connect(end, far[is_read ? 1 : 0]);
    ASSERT_TRUE(completes(end, end->read(kept.slice(), owned.remote(), 0)));
    const auto memory = must(os::Mapping::anonymous(4096));
    {
      const Region region = must(client_node->domain.register_memory(memory.bytes()));
      ASSERT_OK(is_read ? end->read(region.slice(0, 8), owned.remote(), 0)
                        : end->write(region.slice(0, 8), owned.remote(), 0));
      if (is_read) client_node->worker->submit();
    }
    ASSERT_EQ(mprotect(memory.data(), 4096, PROT_NONE), 0);
    EXPECT_TRUE(fails_with(end, Errc::kInvalidArgument, "a Region was destroyed"));
  }
}

TEST_P(VerbsDevice, both_ends_know_their_local_address_and_a_client_can_choose_its_port) {
  const auto without_scheme = [](const std::string& text) {
    return text.substr(std::string_view("rdma://").size());
  };
  const std::string source =
      without_scheme(server_node->listen(GetParam(), {.on_request = [](Request) {}}).address());
  start_connect(client, {.source = source});
  Request request = next_request();
  EXPECT_EQ(request.peer_address(), source);
  EXPECT_EQ(request.local_address(), without_scheme(listener->address()));
  must(request.accept(server));
  ASSERT_TRUE(run_until([&] { return client.connected && server.connected; }));
  EXPECT_EQ(client->local_address(), source);
  EXPECT_EQ(server->local_address(), without_scheme(listener->address()));

  Recorder near;
  Recorder far;
  connect(near, far);
  EXPECT_NE(near->local_address(), source);
  EXPECT_EQ(near->local_address(), far->peer_address());
  Recorder second;
  start_connect(second, {.source = source});
  EXPECT_TRUE(fails_with(second, Errc::kBusy, "cannot connect from " + source));
}

// Soft-RoCE's largest message is 8 MiB.
TEST_P(VerbsDevice, a_transfer_beyond_the_largest_message_arrives_whole) {
  connect();
  const Region source = server_node->noise(8 * kMiB + 5, Access::kRead);
  const Region copy = client_node->zeros(source.size_bytes());
  ASSERT_TRUE(completes(client, client->read(copy.slice(), source.remote(), 0)));
  EXPECT_TRUE(same_bytes(bytes_in(copy), bytes_in(source)));
}

TEST_P(VerbsDevice, links_beyond_the_first_completion_queue_work_and_fail_together) {
  std::deque<Recorder> near(24);
  std::deque<Recorder> far(near.size());
  for (std::size_t link = 0; link < near.size(); ++link) connect(near[link], far[link]);
  for (Recorder& one : near) {
    for (int count = 0; count < 80; ++count) ASSERT_OK(one->send_active({}, {}, {.silent = true}));
  }
  for (Recorder& one : far) ASSERT_TRUE(run_until([&] { return one.messages.size() == 80; }));
  for (Recorder& one : near) one->abort();
  for (Recorder& one : far) EXPECT_TRUE(fails_with(one, Errc::kDisconnected));
  for (Recorder& one : near) ASSERT_TRUE(run_until([&] { return one.closed; }));
  connect();
  EXPECT_TRUE(completes(client, client->flush()));
}

TEST_P(VerbsDevice, read_only_memory_can_be_read_but_not_opened_to_writes) {
  connect();
  const os::Mapping memory = must(os::Mapping::anonymous(8192));
  std::memset(memory.data(), 7, memory.size());
  ASSERT_EQ(mprotect(memory.data(), memory.size(), PROT_READ), 0);
  const Domain& domain = server_node->domain;
  EXPECT_TRUE(failed_with(domain.register_memory(memory.bytes(), {.access = Access::kReadWrite}),
                          Errc::kInvalidArgument, "read-only"));
  const Region source = must(domain.register_memory(memory.bytes(), {.access = Access::kRead}));
  const Region copy = client_node->zeros(memory.size());
  ASSERT_TRUE(completes(client, client->read(copy.slice(), source.remote(), 0)));
  EXPECT_TRUE(all_are(bytes_in(copy), 7));
  EXPECT_EQ(client_node->worker->counters().reads, 1U);
}

std::size_t pinned_kibibytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmPin:") continue;
  status >> word;
  return std::stoul(word);
}

TEST_P(VerbsDevice, a_large_region_is_unpinned_by_the_time_that_it_is_withdrawn) {
  const std::size_t before = pinned_kibibytes();
  Region large = server_node->zeros(65 * kMiB, Access::kWrite);
  EXPECT_GE(pinned_kibibytes(), before + 65 * kKiB);
  ASSERT_TRUE(withdraw(large));
  EXPECT_EQ(pinned_kibibytes(), before);
}

/// Stands where the core does, which would check a key before the device saw it.
struct BareEnd final : LinkEvents {
  explicit BareEnd(const Provider& provider)
      : domain(must(provider.open({}, {}))), worker(must(domain->create_worker())) {
    head.registration = must(domain->register_memory(memory, {.access = Access::kReadWrite}));
  }
  void on_frame(Bytes /*head*/, Bytes /*payload*/) override { heard = true; }
  std::byte* payload_destination(Bytes /*head*/, std::size_t /*payload_bytes*/) override {
    return nullptr;
  }
  void on_immediate(std::uint32_t /*immediate*/, std::size_t /*size_bytes*/) override {}
  void on_done(WorkId /*id*/) override { done = true; }
  void on_writable() override { link->send({}, {.head = bytes_of_text("hello")}); }
  void on_failed(Error cause) override { error = std::move(cause); }
  void on_drained() override {}
  PskAuthenticator* authenticator() override { return psk ? &*psk : nullptr; }

  std::optional<PskAuthenticator> psk;
  std::unique_ptr<ProviderDomain> domain;
  std::unique_ptr<ProviderWorker> worker;
  std::vector<std::byte> memory{4096};
  detail::RegionHead head;
  std::unique_ptr<Link> link;
  bool heard = false;
  bool done = false;
  std::optional<Error> error;
};

struct BarePair {
  bool run(const std::function<bool()>& done) const {
    return test::eventually([&] {
      for (const BareEnd* end : {&near, &far}) {
        end->worker->submit();
        end->worker->poll();
      }
      return done();
    });
  }

  void connect(const std::string& address) {
    const ProviderAddress local{.ip = must(os::parse_ip(must(Address::parse(address)).host, 0))};
    listener = must(far.worker->listen(local, [this](auto came) { incoming = std::move(came); }));
    near.link = must(near.worker->connect(listener->address(), {}, near));
    ASSERT_EQ(near.link->send({}, {}), Posted::kBusy);
    ASSERT_TRUE(run([&] { return incoming != nullptr; }));
    far.link = must(far.worker->adopt(std::move(incoming), far));
    ASSERT_TRUE(run([&] { return far.heard; }));
  }

  /// In the core's order, and until the client has been heard again.
  void authenticate() {
    must(far.link->on_authenticated());
    must(near.link->on_authenticated());
    far.heard = false;
    near.on_writable();
    ASSERT_TRUE(run([&] { return far.heard; }));
    EXPECT_EQ(incoming, nullptr);
    EXPECT_TRUE(near.link->limits().one_sided && far.link->limits().one_sided);
  }

  /// Whether `reader` gets any of the memory of `owner`, given the right rkey.
  bool reads(BareEnd& reader, BareEnd& owner) const {
    std::ranges::fill(owner.memory, std::byte{9});
    const std::vector<std::byte> rkey = owner.link->export_region(*owner.head.registration)->rkey;
    const auto region = must(reader.link->import_region(rkey, 4096, Access::kRead));
    const Slice into(reader.memory.data(), 4096, &reader.head);
    EXPECT_EQ(reader.link->read({}, {{&into, 1}, 4096, region.get()}), Posted::kPending);
    EXPECT_TRUE(run([&] { return reader.error || reader.done; }));
    return !all_are(reader.memory, 0);
  }

  const Provider& provider = *must(find_provider("rdma"));
  BareEnd near{provider};
  BareEnd far{provider};
  std::unique_ptr<Incoming> incoming;
  std::unique_ptr<ProviderListener> listener;
};

TEST_P(VerbsDevice, the_right_rkey_reaches_nothing_until_the_peer_is_authenticated) {
  for (const bool authenticated : {false, true}) {
    for (const bool by_client : {false, true}) {
      SCOPED_TRACE(testing::Message()
                   << "proven " << authenticated << ", by the client " << by_client);
      BarePair pair;
      pair.near.psk.emplace("rdma", key_number(1));
      pair.far.psk.emplace("rdma", KeyRing());
      ASSERT_NO_FATAL_FAILURE(pair.connect(GetParam()));
      if (authenticated) {
        ASSERT_NO_FATAL_FAILURE(pair.authenticate());
      }
      BareEnd& reader = by_client ? pair.near : pair.far;
      BareEnd& owner = by_client ? pair.far : pair.near;
      EXPECT_EQ(pair.reads(reader, owner), authenticated);
    }
  }
}

// An isolated reader would fail on its own side, so this one has no key, as an intruder has none.
TEST_P(VerbsDevice, a_peer_without_a_key_reaches_nothing_at_either_end) {
  for (const bool by_client : {false, true}) {
    BarePair pair;
    BareEnd& owner = by_client ? pair.far : pair.near;
    owner.psk.emplace("rdma", key_number(1));
    ASSERT_NO_FATAL_FAILURE(pair.connect(GetParam()));
    EXPECT_FALSE(pair.reads(by_client ? pair.near : pair.far, owner)) << by_client;
  }
}

TEST_P(VerbsDevice, a_peer_without_cookies_has_direct_access_only_where_that_is_safe) {
  BarePair pair;
  pair.far.psk.emplace("rdma", KeyRing());
  ASSERT_NO_FATAL_FAILURE(pair.connect(GetParam()));
  const bool isolated = !pair.far.link->limits().one_sided;
  must(pair.far.link->on_authenticated());
  EXPECT_EQ(pair.far.link->limits().one_sided, !isolated);
  ASSERT_NE(pair.far.link->send({}, {.head = bytes_of_text("welcome")}), Posted::kBusy);
  ASSERT_TRUE(pair.run([&] { return pair.near.heard; }));
  EXPECT_EQ(pair.reads(pair.near, pair.far), !isolated);
}

TEST_P(VerbsDevice, the_rkey_of_another_domain_is_refused_by_the_device) {
  BarePair pair;
  ASSERT_NO_FATAL_FAILURE(pair.connect(GetParam()));
  BareEnd& near = pair.near;
  BareEnd& far = pair.far;
  BareEnd bystander(pair.provider);
  const std::vector<std::byte> rkey = far.link->export_region(*bystander.head.registration)->rkey;
  EXPECT_TRUE(failed_with(near.link->import_region(Bytes(rkey).first(15), 4096, Access::kRead),
                          Errc::kProtocol));
  const auto region = must(near.link->import_region(rkey, 4096, Access::kRead));
  std::fill(bystander.memory.begin(), bystander.memory.end(), std::byte{9});
  const Slice into(near.memory.data(), 4096, &near.head);
  ASSERT_EQ(near.link->read({}, {{&into, 1}, 4096, region.get()}), Posted::kPending);
  ASSERT_TRUE(pair.run([&] { return near.error || near.done; }));
  ASSERT_TRUE(near.error);
  // Soft-iWARP, which has no immediates either, ends the connection without giving a cause.
  if (near.link->limits().immediates) {
    EXPECT_TRUE(failed_with(*near.error, Errc::kAccessDenied, "key that is wrong or withdrawn"));
  }
  EXPECT_TRUE(all_are(near.memory, 0));
}

}  // namespace
}  // namespace farblock::fabric
