// What changes under an open disk or a running bridge: sizes, keys, and the set of disks.
#include <filesystem>
#include <future>

#include "bridge/bridge.h"
#include "rig.h"
#include "volume/spec.h"

namespace farblock::test {
namespace {

class Changes : public OnEachTransport {
 protected:
  void start_bridge(std::vector<bridge::DiskSettings> disks) {
    running = must(bridge::Bridge::start(
        {.disks = std::move(disks), .control_timeout = 20s, .log = bridge_log.callback()}));
  }
  bridge::DiskSettings disk_at(const std::string& volume, std::optional<Key> key = {}) {
    return {scratch.path(volume + ".sock"), {address(volume)}, std::move(key)};
  }
  Disk open_vhost(const std::string& volume = "v", bool writable = true) {
    return must(Disk::open("vhost:" + disk_at(volume).socket, options(writable)));
  }
  bridge::DiskStatus status() { return running->status().disks.at(0); }
  DiskOptions with(const Key& key) {
    DiskOptions keyed = options();
    keyed.key = key;
    return keyed;
  }
  void restart(const std::string& kind = "file") {
    stop_target();
    serve_again(kind);
  }

  const Data block = random_bytes(kBlock, 1);
  Log bridge_log;
  std::unique_ptr<bridge::Bridge> running;
};
ON_EACH_TRANSPORT(Changes);

TEST_P(Changes, every_client_follows_a_volume_that_grows_under_its_writer) {
  serve(GetParam(), "file");
  start_bridge({disk_at("v")});
  Disk writer = open();
  Disk through_bridge = open_vhost("v", false);
  std::uint64_t size_bytes = kVolumeBytes;
  // At first the vhost: disk has no queue, and so gets no notice.
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(failed_with(writer.write(size_bytes, block), Errc::kOutOfRange));
    size_bytes += kMiB;
    EXPECT_EQ(must(resize_volume({address()}, size_bytes, options())).size_bytes, size_bytes);
    ASSERT_TRUE(eventually([&] { return writer.info().size_bytes == size_bytes; }));
    ASSERT_OK(writer.write(size_bytes - kBlock, block));
    ASSERT_TRUE(eventually([&] { return through_bridge.info().size_bytes == size_bytes; }));
    EXPECT_TRUE(read(through_bridge, size_bytes - kBlock) == block);
  }
  EXPECT_TRUE(failed_with(resize_volume({address()}, kVolumeBytes, options()),
                          Errc::kInvalidArgument, address()));

  stop_target();
  std::filesystem::resize_file(scratch.path("v.img"), size_bytes += kMiB);
  settings.volumes.push_back(
      {"v", must(volume::open(must(volume::parse_spec("file:" + scratch.path("v.img")))))});
  start_target();
  EXPECT_TRUE(eventually([&] { return writer.info().size_bytes == size_bytes; }));
  EXPECT_TRUE(eventually([&] { return through_bridge.info().size_bytes == size_bytes; }));
}

TEST_P(Changes, a_listing_has_every_volume_however_many_pages_that_takes) {
  const auto volume = open_volume("ram");
  std::vector<std::string> names;
  for (char letter = 'a'; letter < 'u'; ++letter) {
    settings.volumes.push_back({names.emplace_back(250, letter), volume});
  }
  serve(GetParam(), "file,block-size=4096");
  names.emplace_back("v");
  std::vector<std::string> listed;
  for (const VolumeInfo& each : must(list_volumes({settings.listen.front()}, options()))) {
    listed.push_back(each.name);
    EXPECT_EQ(each.in_ram, each.name != "v");
  }
  EXPECT_EQ(listed, names);
  const auto only = must(list_volumes({address()}, options()));
  ASSERT_EQ(only.size(), 1U);
  EXPECT_EQ(only[0].block_size_bytes, 4096U);
  EXPECT_TRUE(failed_with(list_volumes({address("x")}, options()), Errc::kNotFound, address("x")));
}

TEST_P(Changes, the_key_goes_on_every_connection_also_after_a_restart) {
  settings.access.keys = {{"a", key_of(1)}};
  serve(GetParam(), "file");
  EXPECT_TRUE(failed_with(Disk::open(address(), options()), Errc::kAccessDenied, address()));
  EXPECT_TRUE(failed_with(Disk::open(address(), with(key_of(2))), Errc::kAccessDenied, "key"));
  EXPECT_TRUE(failed_with(list_volumes({address()}, options()), Errc::kAccessDenied));
  EXPECT_OK(list_volumes({address()}, with(key_of(1))));
  Disk disk = must(Disk::open(address(), with(key_of(1))));
  ASSERT_OK(disk.write(0, block));
  restart();
  EXPECT_TRUE(read(disk, 0) == block);
}

TEST_P(Changes, a_bridge_waits_with_a_wrong_key_and_takes_a_new_one_under_its_client) {
  settings.access.keys = {{"a", key_of(1)}};
  serve(GetParam(), "file");
  start_bridge({disk_at("v", key_of(2))});
  ASSERT_TRUE(eventually([&] { return status().error.find("key") != std::string::npos; }));
  EXPECT_EQ(status().state, bridge::DiskState::kConnecting);
  ASSERT_OK(running->change_disk(disk_at("v", key_of(1))));
  Disk disk = open_vhost();
  ASSERT_OK(disk.write(0, block));

  ASSERT_OK(target->set_access({.keys = {{"a", key_of(3)}}}));
  ASSERT_TRUE(eventually([&] { return bridge_log.lines_with("cannot attach").size() == 2; }));
  EXPECT_EQ(status().state, bridge::DiskState::kReconnecting);
  auto waiting = std::async(std::launch::async, [&] { return read(disk, 0); });
  ASSERT_OK(running->change_disk(disk_at("v", key_of(3))));
  EXPECT_TRUE(waiting.get() == block);
  EXPECT_EQ(bridge_log.lines_with("cannot attach").size(), 2U);
}

TEST_P(Changes, a_bridges_status_follows_its_client_its_claim_and_its_target) {
  serve(GetParam(), "file");
  start_bridge({disk_at("v")});
  ASSERT_TRUE(eventually([&] { return status().state == bridge::DiskState::kIdle; }));
  EXPECT_EQ(status().size_bytes, kVolumeBytes);
  {
    Disk disk = open_vhost();
    ASSERT_OK(disk.write(0, block));
    stop_target();
    ASSERT_TRUE(eventually([&] { return status().state == bridge::DiskState::kReconnecting; }));
    EXPECT_NE(status().error.find(address()), std::string::npos);
    serve_again("file");
    EXPECT_TRUE(read(disk, 0) == block);
    const bridge::DiskStatus now = status();
    EXPECT_EQ(now.state, bridge::DiskState::kConnected);
    EXPECT_EQ(now.address_in_use, address());
    EXPECT_EQ(now.client, fmt::format("process {}", getpid()));
    EXPECT_TRUE(now.holds_claim);
  }
  ASSERT_TRUE(eventually([&] { return status().client.empty(); }));
  const bridge::DiskStatus last = status();
  EXPECT_FALSE(last.holds_claim);
  EXPECT_EQ(last.reconnects, 1U);
  EXPECT_EQ(last.io.operations, (std::array<std::uint64_t, block::kOpCount>{1, 1}));
  EXPECT_EQ(last.io.bytes, (std::array<std::uint64_t, block::kOpCount>{kBlock, kBlock}));
  EXPECT_GT(last.io.latency.count(), 0U);
  EXPECT_GT(running->status().workers.at(0).hits, 0U);
}

TEST_P(Changes, disks_come_and_go_beside_one_that_is_in_use_and_a_stuck_one) {
  settings.volumes.push_back({"w", open_volume("ram", "w")});
  serve_faulty(GetParam());
  start_bridge({});
  ASSERT_OK(running->add_disk(disk_at("w")));
  Disk other = open_vhost("w");
  EXPECT_TRUE(failed_with(running->add_disk(disk_at("w")), Errc::kBusy));
  bridge::DiskSettings for_group = disk_at("v");
  for_group.access.mode = 0660;
  ASSERT_OK(running->add_disk(for_group));
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(for_group.socket).permissions(), perms{0660});
  EXPECT_EQ(std::filesystem::status(disk_at("w").socket).permissions(), perms{0600});
  EXPECT_TRUE(failed_with(running->change_disk(disk_at("v")), Errc::kInvalidArgument, "mode"));

  Disk stuck = open_vhost();
  ASSERT_OK(stuck.write(0, block));
  faulty->stall(1);
  auto writing = std::async(std::launch::async, [&] { return stuck.write(0, block); });
  ASSERT_TRUE(eventually([&] { return faulty->stalled() == 1; }));
  EXPECT_TRUE(failed_with(running->remove_disk(for_group.socket, 50ms), Errc::kTimedOut));
  EXPECT_EQ(running->status().disks.size(), 1U);
  EXPECT_OK(other.write(0, block));
  faulty->resume();
  EXPECT_OK(writing.get());
  EXPECT_TRUE(eventually([&] { return running->add_disk(for_group).has_value(); }));
  EXPECT_TRUE(read(stuck, 0) == block);
  EXPECT_TRUE(failed_with(running->remove_disk("none", 1s), Errc::kNotFound));
}

}  // namespace
}  // namespace farblock::test
