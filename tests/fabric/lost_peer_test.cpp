// A peer process that is stopped or killed: every wait ends, and no buffer is touched late.
#include <cstring>

#include "fabric/peer_process.h"

namespace farblock::fabric {
namespace {

using namespace std::chrono_literals;

constexpr unsigned char kPattern = 0xc3;

class LostPeer : public PeerProcessTest {
 protected:
  /// Once `handed_back`, `memory` is ours: a pattern in it outlasts the stopped peer's return.
  void expect_no_late_write(const Region& memory, const std::function<bool()>& handed_back) {
    // It may take the peer's help to make the memory safe.
    if (!run_until(handed_back, 300ms)) resume_peer();
    ASSERT_TRUE(run_until(handed_back));
    std::memset(memory.data(), kPattern, memory.size_bytes());
    resume_peer();
    run_until([] { return false; }, 150ms);
    EXPECT_TRUE(all_are(bytes_in(memory), kPattern));
  }
};
FABRIC_SUITE(LostPeer);

TEST_P(LostPeer, operations_on_a_stopped_peer_succeed_or_time_out_and_end_once) {
  const Region buffer = server_node->zeros(kPeerRegionBytes);
  const Region source = server_node->noise(100);
  ASSERT_TRUE(start_peer({.timeout = 2s}));
  ASSERT_TRUE(completes(server, server->read(buffer.slice(0, 1), peer_region, 0)));
  stop_peer();
  ASSERT_OK(server->read(buffer.slice(), peer_region, 0, {.context = 0}));
  ASSERT_OK(server->write(source.slice(), peer_region, 0, {.context = 1, .fence = true}));
  ASSERT_OK(server->send(buffer.slice(0, 0), {.context = 2}));
  ASSERT_OK(server->flush({.context = 3}));
  const bool one_sided = server->limits().one_sided;
  ASSERT_TRUE(run_until([&] { return server.error || server.completions.size() == 4; }));
  if (server.error) {
    EXPECT_EQ(server.error->code, Errc::kTimedOut);
  }
  expect_no_late_write(buffer, [&] { return server.completions.size() >= 4; });
  ASSERT_EQ(server.completions.size(), 4U);
  EXPECT_EQ(server.completions[0].status, one_sided ? Errc::kOk : Errc::kTimedOut);
  for (std::size_t i = 0; i < 4; ++i) EXPECT_EQ(server.completions[i].context, i);
}

TEST_P(LostPeer, a_stopped_writer_touches_nothing_after_the_region_is_withdrawn) {
  Region memory = server_node->zeros(kPeerRegionBytes, Access::kWrite);
  ASSERT_TRUE(start_peer());
  command(Command::kWriteForEver, memory);
  stop_peer();
  expect_no_late_write(memory, [&] { return memory.withdraw() == Errc::kOk; });
}

TEST_P(LostPeer, a_stopped_writer_touches_nothing_after_the_endpoint_has_closed) {
  const Region memory = server_node->zeros(kPeerRegionBytes, Access::kWrite);
  ASSERT_TRUE(start_peer());
  command(Command::kWriteForEver, memory);
  stop_peer();
  server->abort();
  expect_no_late_write(memory, [&] { return server.closed; });
}

TEST_P(LostPeer, a_running_writer_touches_nothing_after_the_region_is_withdrawn) {
  Region memory = server_node->zeros(kPeerRegionBytes, Access::kWrite);
  ASSERT_TRUE(start_peer());
  command(Command::kWriteForEver, memory);
  expect_no_late_write(memory, [&] { return memory.withdraw() == Errc::kOk; });
  // A device ends the connection if the peer was too slow to drop its key.
  if (scheme() == "shm" || scheme() == "tcp") {
    EXPECT_TRUE(completes(server, server->flush()));
  }
}

TEST_P(LostPeer, a_killed_peer_ends_every_operation_and_frees_every_region) {
  Region memory = server_node->zeros(kPeerRegionBytes, Access::kWrite);
  ASSERT_TRUE(start_peer());
  const Region large = server_node->noise(server->limits().inline_bytes + 1);
  command(Command::kWriteForEver, memory);
  ASSERT_OK(server->receive({}));
  ASSERT_OK(server->send(large.slice(), {.silent = true}));
  kill_peer();
  ASSERT_TRUE(fails_with(server, Errc::kDisconnected));
  ASSERT_EQ(server.completions.size(), 2U);
  for (const Completion& completion : server.completions) {
    EXPECT_EQ(completion.status, Errc::kDisconnected);
  }
  EXPECT_OK(memory.withdraw());
  Recorder near;
  Recorder far;
  connect(near, far);
  EXPECT_TRUE(completes(near, near->flush()));
}

}  // namespace
}  // namespace farblock::fabric
