// What only shm has: hazard flags, descriptors, namespaces, and a peer that corrupts shared memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>

#include "fabric/memory/rkey_cache.h"
#include "fabric/peer_process.h"
#include "fabric/providers/shm/ring.h"
#include "fabric/setup/address.h"
#include "os/memory/mapping.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;
using shm::ControlMessage;
using test::failed_with;
using test::must;

std::vector<std::string> only_shm() {
  std::vector<std::string> addresses = listen_addresses();
  std::erase_if(addresses,
                [](const std::string& address) { return address != "shm" || usual_key(); });
  return addresses;
}

std::vector<int> descriptors_of_memory(std::string_view name) {
  std::vector<int> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (std::filesystem::read_symlink(entry, ignored).string().find(name) != std::string::npos) {
      found.push_back(std::stoi(entry.path().filename()));
    }
  }
  return found;
}

// The mappings of the named memory in this process, with their rights as /proc shows them.
std::vector<std::pair<std::byte*, std::string>> mappings_of_memory(std::string_view name) {
  std::vector<std::pair<std::byte*, std::string>> found;
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/self/maps", "r"), std::fclose);
  for (char text[512]; std::fgets(text, sizeof(text), maps.get()) != nullptr;) {
    const std::string line = text;
    if (line.find(name) == std::string::npos) continue;
    found.emplace_back(reinterpret_cast<std::byte*>(std::stoull(line, nullptr, 16)),
                       line.substr(line.find(' ') + 1, 4));
  }
  return found;
}

class Shm : public PeerProcessTest {
 protected:
  [[nodiscard]] os::Fd connect_socket() const {
    return must(os::connect_unix(listener->address().substr(4), SOCK_SEQPACKET));
  }

  /// Whether the server hangs up on a peer that starts with this packet.
  bool is_turned_away(Bytes packet, std::span<const int> fds = {}) {
    const os::Fd socket = connect_socket();
    must(os::send_with_fds(socket.get(), packet, fds));
    return run_until([&] {
      std::array<std::byte, 64> buffer;
      std::vector<os::Fd> received;
      return !os::receive_with_fds(socket.get(), buffer, received);
    });
  }

  static shm::Layout& shared_layout() {
    return *reinterpret_cast<shm::Layout*>(mappings_of_memory("farblock-link").at(0).first);
  }
};
FABRIC_SUITE_ON(Shm, only_shm());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Shm);

TEST_P(Shm, a_socket_file_is_private_is_not_taken_while_it_lives_and_goes_with_its_listener) {
  const test::Scratch scratch;
  const std::string path = scratch.path("s.sock");
  const ListenOptions options{
      .on_request = [&](Request request) { requests.push_back(std::move(request)); }};
  listener = server_node->listen("shm:" + path, options);
  EXPECT_EQ(listener->address(), "shm:" + path);
  struct stat status {};
  ASSERT_EQ(stat(path.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0077, 0U);
  EXPECT_TRUE(failed_with(client_node->worker->listen("shm:" + path, options), Errc::kBusy, path));
  connect();
  EXPECT_EQ(server->peer_address(), "process " + std::to_string(getpid()));
  listener.reset();
  EXPECT_FALSE(std::filesystem::exists(path));
  EXPECT_TRUE(completes(client, client->flush()));
}

TEST_P(Shm, a_socket_file_gets_the_listeners_mode) {
  const test::Scratch scratch;
  listener = server_node->listen("shm:" + scratch.path("s"),
                                 {.on_request = [](Request) {}, .socket_mode = 0660});
  EXPECT_EQ(std::filesystem::status(scratch.path("s")).permissions(), std::filesystem::perms{0660});
}

TEST(ShmAddress, keeps_its_path_when_it_is_printed_and_parsed_again) {
  for (const char* path : {"a", "/a", "//a", "///a"}) {
    EXPECT_EQ(must(Address::parse(Address{.scheme = "shm", .path = path}.to_string())).path, path);
  }
}

TEST_P(Shm, another_user_is_turned_away_from_an_abstract_socket) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can act as another user";
  ASSERT_EQ(seteuid(12345), 0);
  start_connect(client);
  ASSERT_EQ(seteuid(0), 0);
  EXPECT_TRUE(fails_with(client, Errc::kDisconnected));
  EXPECT_TRUE(requests.empty());
}

TEST_P(Shm, a_peer_in_other_user_and_pid_namespaces_is_reached_directly) {
  if (!start_peer({}, Namespaces::kItsOwn)) GTEST_SKIP() << "user namespaces are forbidden here";
  const Region memory = server_node->zeros(kPeerRegionBytes, Access::kWrite);
  const Region copy = server_node->zeros(kPeerRegionBytes);
  command(Command::kWriteOnce, memory);
  ASSERT_TRUE(completes(server, server->read(copy.slice(), peer_region, 0)));
  EXPECT_TRUE(all_are(bytes_in(memory), kPeerFill));
  EXPECT_TRUE(all_are(bytes_in(copy), kPeerFill));
  EXPECT_EQ(server_node->worker->counters().reads, 1U);
  kill_peer();
  EXPECT_TRUE(fails_with(server, Errc::kDisconnected));
}

TEST_P(Shm, a_stopped_peers_hazard_flag_holds_the_region_and_the_endpoint_until_it_dies) {
  Region memory = server_node->zeros(4096, Access::kWrite);
  ASSERT_TRUE(start_peer({.timeout = 1s}));
  command(Command::kBorrow, memory);
  stop_peer();
  ASSERT_OK(server->flush());
  ASSERT_TRUE(run_until([&] { return server.error.has_value(); }));
  EXPECT_EQ(server.error->code, Errc::kTimedOut);
  settle();
  EXPECT_FALSE(server.closed);
  EXPECT_EQ(memory.withdraw(), Errc::kBusy);
  kill_peer();
  EXPECT_OK(memory.withdraw());
  EXPECT_TRUE(run_until([&] { return server.closed; }));
}

TEST_P(Shm, a_hazard_flag_holds_the_region_even_after_its_worker_is_gone) {
  Region memory = server_node->zeros(4096, Access::kWrite);
  ASSERT_TRUE(start_peer());
  command(Command::kBorrow, memory);
  listener.reset();
  server_node->worker.reset();
  EXPECT_EQ(memory.withdraw(), Errc::kBusy);
  kill_peer();
  EXPECT_OK(memory.withdraw());
}

TEST_P(Shm, a_withdrawal_waits_for_what_the_peer_writes_through_a_borrowed_pointer) {
  Region memory = server_node->zeros(4096, Access::kWrite);
  ASSERT_TRUE(start_peer());
  command(Command::kBorrow, memory);
  EXPECT_EQ(memory.withdraw(), Errc::kBusy);
  command(Command::kGiveBack, memory);
  EXPECT_OK(memory.withdraw());
  EXPECT_TRUE(all_are(bytes_in(memory), kPeerFill));
}

TEST_P(Shm, both_ends_stay_until_a_borrowed_pointer_is_given_back) {
  const Region memory = server_node->zeros(4096, Access::kWrite);
  connect();
  ASSERT_OK(client->prepare(memory.remote()));
  ASSERT_TRUE(completes(client, client->flush()));
  ASSERT_NE(client->borrow(memory.remote(), 0, 1, Access::kWrite), nullptr);
  server->abort();
  ASSERT_TRUE(run_until([&] { return client.error.has_value(); }));
  settle();
  EXPECT_FALSE(server.closed || client.closed);
  EXPECT_OK(client->give_back(memory.remote()));
  polled = {server_node->worker.get()};
  EXPECT_TRUE(run_until([&] { return server.closed; }));
}

TEST_P(Shm, a_read_only_region_is_handed_over_by_a_descriptor_that_cannot_write) {
  const Region owned = server_node->noise(4096, Access::kRead);
  const Region copy = client_node->zeros(4096);
  connect();
  ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
  EXPECT_EQ(client_node->worker->counters().reads, 1U);
  std::byte* borrowed = client->borrow(owned.remote(), 0, 4096, Access::kRead);
  ASSERT_NE(borrowed, nullptr);
  EXPECT_NE(mprotect(borrowed, 4096, PROT_READ | PROT_WRITE), 0);
  EXPECT_OK(client->give_back(owned.remote()));
}

TEST_P(Shm, hundreds_of_regions_are_handed_over_while_the_accessor_does_not_run) {
  constexpr std::size_t kCount = 400;
  const Region source = client_node->noise(8);
  std::vector<Region> regions;
  connect();
  for (std::size_t i = 0; i < kCount; ++i) {
    regions.push_back(server_node->zeros(8, Access::kWrite));
    ASSERT_OK(client->prepare(regions.back().remote()));
  }
  client_node->worker->submit();
  while (server_node->worker->poll()) {
  }
  for (const Region& region : regions) {
    ASSERT_TRUE(completes(client, client->write(source.slice(), region.remote(), 0)));
  }
  EXPECT_EQ(client_node->worker->counters().writes, kCount);
}

TEST_P(Shm, a_file_that_its_owner_shrinks_fails_the_access_and_not_the_process) {
  ASSERT_OK(os::install_bus_guard());
  const test::Scratch scratch;
  const Region owned = must(server_node->domain.map_file(scratch.path("f"), 8192, Access::kRead));
  const Region copy = client_node->zeros(8192);
  connect();
  ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
  const std::byte* borrowed = client->borrow(owned.remote(), 0, 1, Access::kRead);
  ASSERT_NE(borrowed, nullptr);
  ASSERT_EQ(truncate(scratch.path("f").c_str(), 0), 0);
  ASSERT_OK(client->read(copy.slice(), owned.remote(), 0));
  const std::byte substitute = *static_cast<const volatile std::byte*>(borrowed);
  EXPECT_EQ(substitute, std::byte{0});
  EXPECT_EQ(client->give_back(owned.remote()), Errc::kIo);
  EXPECT_TRUE(fails_with(client, Errc::kIo, "has shrunk"));
  EXPECT_EQ(next(client).status, Errc::kIo);
}

TEST_P(Shm, a_descriptor_that_is_not_the_regions_memory_is_not_mapped) {
  std::vector<std::byte> heap = test::random_bytes(8192, 1);
  const os::Fd too_short = must(os::create_sealed_memory("short", 100));
  const os::Fd no_file = must(os::Fd::duplicate(must(os::EventFd::create()).fd()));
  const Region copy = client_node->zeros(heap.size());
  connect();
  for (const int fd : {too_short.get(), no_file.get()}) {
    Region owned =
        must(server_node->domain.register_memory(heap, {.access = Access::kReadWrite, .fd = fd}));
    ASSERT_TRUE(completes(client, client->read(copy.slice(), owned.remote(), 0)));
    EXPECT_TRUE(same_bytes(bytes_in(copy), heap));
    EXPECT_TRUE(withdraw(owned));
  }
  EXPECT_EQ(client_node->worker->counters().reads, 0U);
}

TEST_P(Shm, a_bad_greeting_ends_only_that_connection_and_its_descriptors_are_closed) {
  connect();
  const ControlMessage hello{ControlMessage::kHello, shm::kVersion};
  const os::Fd good = must(os::create_sealed_memory("offered", sizeof(shm::Layout)));
  const os::Fd too_short = must(os::create_sealed_memory("offered", 4096));
  const os::Fd unsealed(memfd_create("offered", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(unsealed.get(), sizeof(shm::Layout)), 0);
  EXPECT_TRUE(is_turned_away(bytes_of_text("GET / HTTP/1.1\r\nHost: here\r\n\r\n")));
  EXPECT_TRUE(is_turned_away(bytes_of_text("?")));
  EXPECT_TRUE(is_turned_away(bytes_of(ControlMessage{ControlMessage::kDoorbell, 0})));
  EXPECT_TRUE(is_turned_away(bytes_of(hello)));
  EXPECT_TRUE(is_turned_away(bytes_of(hello), std::array{unsealed.get()}));
  EXPECT_TRUE(is_turned_away(bytes_of(hello), std::array{too_short.get()}));
  EXPECT_TRUE(is_turned_away(bytes_of(hello), std::array{good.get(), good.get()}));
  EXPECT_TRUE(
      is_turned_away(bytes_of(ControlMessage{ControlMessage::kHello, 99}), std::array{good.get()}));
  EXPECT_TRUE(requests.empty());
  EXPECT_EQ(descriptors_of_memory("offered").size(), 3U);
  EXPECT_TRUE(completes(client, client->flush()));
}

TEST_P(Shm, a_peer_cannot_pile_up_descriptors) {
  const test::Scratch scratch;
  const auto other = must(os::UnixListener::open(scratch.path("s"), SOCK_SEQPACKET));
  client.endpoint = must(client_node->worker->connect("shm:" + scratch.path("s"), client));
  const os::Fd socket = must(os::accept_connection(other.fd()));
  const os::Fd memory = must(os::create_sealed_memory("piled", 4096));
  for (std::uint32_t id = 1; id <= shm::kMaxGrants + 1; ++id) {
    must(os::send_with_fds(socket.get(), bytes_of(ControlMessage{ControlMessage::kRegion, id}),
                           std::array{memory.get()}));
    client_node->worker->wait(100us);
  }
  EXPECT_TRUE(fails_with(client, Errc::kProtocol));
  EXPECT_EQ(descriptors_of_memory("piled").size(), 1U);
}

TEST_P(Shm, a_server_of_another_version_is_named_as_such) {
  const test::Scratch scratch;
  const auto other = must(os::UnixListener::open(scratch.path("s"), SOCK_SEQPACKET));
  client.endpoint = must(client_node->worker->connect("shm:" + scratch.path("s"), client));
  const os::Fd socket = must(os::accept_connection(other.fd()));
  must(os::send_with_fds(socket.get(), bytes_of(ControlMessage{ControlMessage::kHello, 99})));
  EXPECT_TRUE(fails_with(client, Errc::kProtocol, "version 99"));
}

TEST_P(Shm, a_record_of_impossible_size_is_a_protocol_error) {
  connect();
  auto& cells = shared_layout().connector.outgoing.cells;
  for (std::size_t i = 0; i < shm::kRingCells; ++i) {
    cells[i].word = std::bit_cast<std::uint64_t>(
        shm::RecordHeader{shm::RecordHeader::sequence_at(i), 8, 0xffff});
  }
  EXPECT_TRUE(fails_with(server, Errc::kProtocol, "malformed"));
}

TEST_P(Shm, a_payload_that_looks_like_records_is_never_taken_for_one) {
  connect();
  const std::size_t lap_messages = shm::kRingCells / 65 + 1;
  const std::vector<std::uint64_t> filler(512, ~std::uint64_t{0});
  auto& cells = shared_layout().connector.outgoing.cells;
  for (std::size_t message = 0; message < lap_messages; ++message) {
    ASSERT_TRUE(completes(client, client->send_active({}, Slice(filler.data(), 4096))));
    ASSERT_TRUE(run_until([&] { return server.messages.size() == message + 1; }));
  }
  // Turn the first lap's payloads into the headers that their cells would have in the second.
  std::size_t planted = 0;
  for (std::size_t i = 0; i < shm::kRingCells; ++i) {
    if (cells[i].word != ~std::uint64_t{0}) continue;
    cells[i].word = std::bit_cast<std::uint64_t>(
        shm::RecordHeader{shm::RecordHeader::sequence_at(shm::kRingCells + i), 0, 0});
    ++planted;
  }
  ASSERT_GT(planted, shm::kRingCells / 2);
  for (std::size_t i = 0; i < shm::kRingCells; ++i) ASSERT_TRUE(completes(client, client->flush()));
}

TEST_P(Shm, scribbling_on_the_shared_memory_neither_crashes_nor_hangs_either_end) {
  const Region source = client_node->noise(3000);
  const Region owned = server_node->zeros(3000, Access::kWrite);
  for (unsigned seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Recorder near;
    Recorder far;
    connect(near, far);
    auto* bytes = reinterpret_cast<unsigned char*>(&shared_layout());
    for (int round = 0; round < 200 && !near.error && !far.error; ++round) {
      static_cast<void>(near->send_active({}, source.slice(0, random() % 300)));
      static_cast<void>(near->write(source.slice(), owned.remote(), 0));
      for (int i = 0; i < 500; ++i) bytes[random() % sizeof(shm::Layout)] = random();
      for (Worker* worker : polled) worker->poll();
    }
    if (!near.closed) near->abort();
    if (!far.closed) far->abort();
    ASSERT_TRUE(run_until([&] { return near.closed && far.closed; }));
  }
}

TEST_P(Shm, offers_from_ever_new_regions_stop_adding_to_the_receivers_keys) {
  connect();
  std::vector<std::byte> heap(client->limits().inline_bytes + 1);
  const Region buffer = server_node->zeros(heap.size());
  std::vector<Region> regions;
  const auto frames_to_take_one = [&] {
    regions.push_back(must(client_node->domain.register_memory(heap, {.access = Access::kRead})));
    const std::uint64_t before = server_node->worker->counters().work_requests;
    EXPECT_OK(server->receive(buffer.slice()));
    EXPECT_TRUE(completes(client, client->send(regions.back().slice())));
    EXPECT_OK(next(server).status);
    return server_node->worker->counters().work_requests - before;
  };
  const std::uint64_t with_asking = frames_to_take_one();
  while (regions.size() < detail::kMaxRkeysForOffers && !HasFailure()) frames_to_take_one();
  EXPECT_EQ(frames_to_take_one(), with_asking - 1);
}

}  // namespace
}  // namespace farblock::fabric
