// The settings that the daemons' shorthands stand for, where running them needs a fixed port or an
// RDMA device. tests/e2e runs the others.
#include "service/flags.h"

#include "support/testing.h"

namespace farblock::service {
namespace {

using test::must;
using Strings = std::vector<std::string>;

Strings addresses_for(const Strings& storage_servers, const std::string& device = "") {
  BridgeFlags flags{.storage_servers = storage_servers, .vhost_socket = "a.sock"};
  flags.settings.bridge.fabric.device = device;
  return must(settings_from(flags)).bridge.disks.at(0).addresses;
}

TEST(TargetFlags, with_no_address_it_listens_on_loopback_only) {
  TargetFlags flags;
  EXPECT_EQ(must(settings_from(flags)).listen, Strings{"tcp://127.0.0.1:7420"});
  flags.settings.fabric.device = "mlx5_0";
  EXPECT_EQ(must(settings_from(flags)).listen, Strings{"tcp://127.0.0.1:7420"});
}

TEST(TargetFlags, listen_port_adds_every_address_and_with_a_device_means_rdma) {
  TargetFlags flags{.settings = {.listen = {"shm:t.sock"}}, .listen_port = 12345};
  for (const std::string scheme : {"tcp", "rdma"}) {
    flags.settings.fabric.device = scheme == "rdma" ? "03:00.0" : "";
    const Strings listen = must(settings_from(flags)).listen;
    ASSERT_EQ(listen.size(), 2);
    EXPECT_EQ(listen[0], "shm:t.sock");
    EXPECT_TRUE(listen[1] == scheme + "://[::]:12345" || listen[1] == scheme + "://0.0.0.0:12345");
  }
}

TEST(TargetFlags, the_default_volume_may_pass_4_gib) {
  const TargetFlags flags{.block_count = 1U << 20, .block_size_bytes = 65536};
  EXPECT_EQ(must(settings_from(flags)).volumes.at(0).spec.size_bytes, std::uint64_t{1} << 36);
}

TEST(BridgeFlags, a_bare_host_and_port_means_tcp_and_with_a_device_rdma) {
  EXPECT_EQ(addresses_for({"127.0.0.1:12345", "[::1]:1/vm", "localhost:7420"}),
            (Strings{"tcp://127.0.0.1:12345", "tcp://[::1]:1/vm", "tcp://localhost:7420"}));
  EXPECT_EQ(addresses_for({"127.0.0.1:12345"}, "mlx5_0"), Strings{"rdma://127.0.0.1:12345"});
}

TEST(BridgeFlags, any_other_address_is_left_as_it_is) {
  const Strings others = {"tcp://127.0.0.1:1/vm", "shm:1/vm", "t.sock", "7420",
                          "localhost:",           "/a:1"};
  EXPECT_EQ(addresses_for(others, "mlx5_0"), others);
}

TEST(BridgeFlags, a_disk_takes_several_paths_and_escaped_commas) {
  const auto disk = must(parse_disk("a b.sock=shm:x,,y=z.sock/v,tcp://localhost/v"));
  EXPECT_EQ(disk.socket, "a b.sock");
  EXPECT_EQ(disk.addresses, (Strings{"shm:x,y=z.sock/v", "tcp://localhost/v"}));
}

}  // namespace
}  // namespace farblock::service
