// The settings that the daemons' shorthands stand for, where running them needs a fixed port or an
// RDMA device. tests/e2e runs the others.
#include "service/config/bridge_settings.h"
#include "service/config/target_settings.h"
#include "support/testing.h"

namespace farblock::service {
namespace {

using test::must;
using Strings = std::vector<std::string>;

/// A flag with no values is a switch.
Invocation with_flags(const std::map<std::string, Strings>& flags) {
  Invocation invocation;
  for (const auto& [name, texts] : flags) {
    Entry& entry = invocation.flags.emplace_back(Entry{.name = name});
    for (const std::string& text : texts) entry.values.push_back({text});
    if (texts.empty()) entry.values.push_back({true});
  }
  return invocation;
}

Strings addresses_for(const Strings& storage_servers, const std::string& device = "") {
  std::map<std::string, Strings> flags{{"storage-server", storage_servers}, {"vhost", {"a.sock"}}};
  if (!device.empty()) flags["device"] = {device};
  return must(load_bridge(with_flags(flags))).bridge.disks.at(0).addresses;
}

TEST(TargetFlags, with_no_address_it_listens_on_loopback_only) {
  const Strings loopback{"tcp://127.0.0.1:7420"};
  EXPECT_EQ(must(load_target({})).listen, loopback);
  EXPECT_EQ(must(load_target(with_flags({{"device", {"mlx5_0"}}}))).listen, loopback);
  EXPECT_EQ(must(load_target(with_flags({{"insecure", {}}}))).listen, loopback);
}

TEST(TargetFlags, listen_port_adds_every_address_and_with_a_device_means_rdma) {
  std::map<std::string, Strings> flags{
      {"listen", {"shm:t.sock"}}, {"listen-port", {"12345"}}, {"insecure", {}}};
  for (const std::string scheme : {"tcp", "rdma"}) {
    if (scheme == "rdma") flags["device"] = {"03:00.0"};
    const Strings listen = must(load_target(with_flags(flags))).listen;
    ASSERT_EQ(listen.size(), 2);
    EXPECT_EQ(listen[0], "shm:t.sock");
    EXPECT_TRUE(listen[1] == scheme + "://[::]:12345" || listen[1] == scheme + "://0.0.0.0:12345");
  }
}

TEST(TargetFlags, the_default_volume_may_pass_4_gib) {
  const auto flags = with_flags({{"block-count", {"1048576"}}, {"block-size", {"64k"}}});
  EXPECT_EQ(must(load_target(flags)).volumes.at(0).spec.size_bytes, std::uint64_t{1} << 36);
}

TEST(BridgeFlags, a_bare_host_and_port_means_tcp_and_with_a_device_rdma) {
  EXPECT_EQ(addresses_for({"127.0.0.1:12345", "[::1]:1/vm", "localhost:7420"}),
            (Strings{"tcp://127.0.0.1:12345", "tcp://[::1]:1/vm", "tcp://localhost:7420"}));
  EXPECT_EQ(addresses_for({"127.0.0.1:12345"}, "mlx5_0"), Strings{"rdma://127.0.0.1:12345"});
}

TEST(BridgeFlags, any_other_address_is_left_as_it_is) {
  for (const std::string address : {"tcp://127.0.0.1:1/vm", "shm:1/vm"}) {
    EXPECT_EQ(addresses_for({address}, "mlx5_0"), Strings{address});
  }
  for (const std::string address : {"t.sock", "7420", "localhost:", "/a:1"}) {
    EXPECT_FALSE(load_bridge(with_flags({{"disk", {"a.sock=" + address}}}))) << address;
  }
}

TEST(BridgeFlags, a_disk_takes_several_paths_and_escaped_commas) {
  const auto flags = with_flags({{"disk", {"a b.sock=shm:x,,y=z.sock/v,shm:t.sock/v"}}});
  const auto disk = must(load_bridge(flags)).bridge.disks.at(0);
  EXPECT_EQ(disk.socket, "a b.sock");
  EXPECT_EQ(disk.addresses, (Strings{"shm:x,y=z.sock/v", "shm:t.sock/v"}));
}

}  // namespace
}  // namespace farblock::service
