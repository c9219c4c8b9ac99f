// What depends on time, on the order of events, or on networks that a test cannot have.
#include "control_rig.h"
#include "target/nvmf/control/controller_ids.h"
#include "target/nvmf/control/subsystems.h"

namespace farblock::target::nvmf {
namespace {

using namespace std::chrono_literals;
using NvmeControl = ControlRig;

TEST_F(NvmeControl, a_controller_ends_after_twice_its_keep_alive_timeout) {
  const ConnectionId admin = connect({.keep_alive_ms = 5000});
  const ConnectionId queue = add_queue(admin);
  pass(9s);
  EXPECT_EQ(answered(send(admin, {.opcode = 0x18})).status, kAccepted);
  pass(9999ms);
  controller_status(admin);  // Only a keep-alive counts.
  EXPECT_TRUE(closed.empty());
  pass(1ms);
  EXPECT_EQ(closed, (std::set{admin, queue}));
  EXPECT_TRUE(has_logged("on volume v: it has sent no keep-alive for 10 s"));
  finish_closing(admin);
  finish_closing(queue);
  EXPECT_TRUE(control.sessions.idle());
  EXPECT_TRUE(volume_status().claim);
}

TEST_F(NvmeControl, with_no_keep_alive_only_an_idle_discovery_controller_ends) {
  connect({});
  const ConnectionId discovery = connect({kDiscovery});
  pass(119s);
  controller_status(discovery);
  pass(119s);
  EXPECT_TRUE(closed.empty());
  pass(1h);
  EXPECT_EQ(closed, std::set{discovery});
}

TEST_F(NvmeControl, a_connection_has_five_seconds_to_connect_and_authenticate) {
  const ConnectionId refused = open();
  EXPECT_EQ(status_of_connect(refused, {"nqn.2026-01.org.example:none"}), kBadParameter);
  set_access({.keys = {{"k", Key::from_secret(std::array<std::byte, kKeyBytes>{})}}});
  const ConnectionId silent = open();
  const ConnectionId unproved = open();
  EXPECT_EQ(answered(send_connect(unproved, {})).result >> 16, 2U);
  pass(4999ms);
  EXPECT_TRUE(closed.empty());
  pass(1ms);
  EXPECT_EQ(closed, (std::set{refused, silent, unproved}));
  for (const ConnectionId id : {refused, silent, unproved}) finish_closing(id);
  EXPECT_EQ(refusals, (std::map<Errc, unsigned>{{Errc::kTimedOut, 2}, {Errc::kNotFound, 1}}));
}

TEST_F(NvmeControl, strangers_push_out_the_oldest_of_their_port_but_no_expected_queue) {
  add_port(TransportType::kTcp, "127.0.0.1");
  const ConnectionId admin = connect({});
  send(admin, {.opcode = 0x09, .cdw10 = 7, .cdw11 = 0x10001});  // Two I/O queues.
  const ConnectionId first = open();
  const ConnectionId second = open();
  const ConnectionId one_too_many = open();
  open(2);
  for (int i = 0; i < 256; ++i) open(1, "127.0.0.1", "127.0.0.9");
  EXPECT_EQ(closed, std::set{one_too_many});
  pass(29s);
  EXPECT_EQ(status_of_connect(first, {.queue_id = 1, .controller_id = controller_ids[admin]}),
            kAccepted);
  EXPECT_FALSE(closed.contains(second));
  pass(1s);
  EXPECT_TRUE(closed.contains(second));
  EXPECT_FALSE(closed.contains(first));
}

TEST_F(NvmeControl, a_host_is_told_to_retry_while_its_volume_may_be_opening) {
  const std::string chosen = "nqn.2026-01.org.example:late";
  const std::string unknown = nvme::default_nqn(2);
  control.volumes.announce("late", "");
  pass();
  EXPECT_EQ(status_of_connect(open(), {unknown}), kBusy);
  EXPECT_TRUE(has_logged("may be volume late, which is not open yet"));
  set_access({.nvme = {{"late", {chosen, {}}}}});
  EXPECT_EQ(status_of_connect(open(), {unknown}), kBadParameter);
  EXPECT_EQ(status_of_connect(open(), {chosen}), kBusy);
  set_access({.nvme = {{"late", {chosen, {"nqn.other"}}}}});
  EXPECT_EQ(status_of_connect(open(), {chosen}), kBadParameter);
  // A volume that is closed to a host is answered like one that does not exist.
  set_access({.nvme = {{"v", {"", {"nqn.other"}}}}});
  EXPECT_EQ(status_of_connect(open(), {}), kBusy);
  add_volume("late", 2);
  EXPECT_EQ(status_of_connect(open(), {unknown}), kAccepted);
  EXPECT_EQ(status_of_connect(open(), {}), kBadParameter);
}

TEST_F(NvmeControl, a_listed_host_is_not_asked_for_a_key_while_its_volume_is_opening) {
  control.volumes.announce("late", "");
  set_access({.keys = {{"k", Key::from_secret(std::array<std::byte, kKeyBytes>{})}},
              .insecure = true,
              .nvme = {{"late", {"", {Names().host}}}}});
  EXPECT_EQ(status_of_connect(open(), {nvme::default_nqn(2)}), kBusy);
}

TEST_F(NvmeControl, a_host_that_meets_a_limit_is_told_to_retry) {
  for (const std::string& subsystem : {kVolumeNqn, kDiscovery}) {
    ConnectionId last;
    for (const char* host : {"a", "b", "c", "d"}) last = connect({subsystem, host});
    EXPECT_EQ(status_of_connect(open(), {subsystem}), kBusy);
    finish_closing(last);
    EXPECT_EQ(status_of_connect(open(), {subsystem}), kAccepted);
  }
  EXPECT_EQ(refusals[Errc::kNoResources], 2U);
  EXPECT_TRUE(has_logged("at most 4 sessions") && has_logged("at most 4 discovery controllers"));
}

TEST_F(NvmeControl, without_a_key_or_insecure_only_our_own_user_gets_in_over_loopback_tcp) {
  add_port(TransportType::kTcp, "0.0.0.0");
  add_port(TransportType::kRdma, "127.0.0.1");
  const auto outsiders = [this] {
    return std::set{open(1, "127.0.0.1", "127.0.0.1", "this is user 7"), open(2), open(3)};
  };
  for (const ConnectionId id : outsiders()) EXPECT_EQ(status_of_connect(id, {}), kBadHost);
  EXPECT_TRUE(has_logged("this is user 7"));
  set_access({.insecure = true});
  connect({});
  const std::set<ConnectionId> admitted = outsiders();
  for (const ConnectionId id : admitted) connect({kDiscovery}, id);
  set_access({});
  EXPECT_EQ(closed, admitted);
}

TEST_F(NvmeControl, a_reconnect_is_answered_only_once_the_old_queues_have_closed) {
  const ConnectionId old_admin = connect({});
  const ConnectionId old_queue = add_queue(old_admin);
  const ConnectionId admin = open();
  EXPECT_FALSE(send_connect(admin, {}));
  EXPECT_EQ(closed, std::set{old_queue});
  pass(1min);
  EXPECT_EQ(closed, (std::set{old_admin, old_queue}));
  finish_closing(old_admin);
  EXPECT_FALSE(replies.contains(admin) || closed.contains(admin));
  finish_closing(old_queue);
  EXPECT_EQ(replies.at(admin).status, kAccepted);
}

TEST_F(NvmeControl, a_reset_waits_for_the_queues_and_keeps_the_claim) {
  const ConnectionId admin = connect({});
  const ConnectionId queue = add_queue(admin);
  configure(admin, 0);
  EXPECT_EQ(closed, std::set{queue});
  EXPECT_EQ(controller_status(admin), 1U);
  finish_closing(queue);
  EXPECT_EQ(controller_status(admin), 0U);
  configure(admin, kEnabled);
  EXPECT_EQ(write_access.at(add_queue(admin)), WriteAccess::kGranted);
  EXPECT_EQ(volume_status().attaches, 1U);
}

TEST_F(NvmeControl, a_shutdown_releases_the_claim_even_if_the_host_does_not_wait_for_it) {
  const ConnectionId admin = connect({});
  const ConnectionId queue = add_queue(admin);
  configure(admin, kShuttingDown);
  EXPECT_EQ(controller_status(admin), 5U);
  finish_closing(admin);
  finish_closing(queue);
  EXPECT_FALSE(volume_status().claim);
  EXPECT_TRUE(control.sessions.idle());
}

TEST_F(NvmeControl, a_controller_that_is_enabled_after_a_shutdown_claims_anew) {
  const ConnectionId admin = connect({});
  configure(admin, kShuttingDown);
  pass(1min);
  EXPECT_EQ(controller_status(admin), 9U);
  configure(admin, 0);
  EXPECT_FALSE(volume_status().claim);
  holds_saves = true;
  configure(admin, kEnabled);
  const ConnectionId queue = open();
  EXPECT_FALSE(send_connect(queue, {.queue_id = 1, .controller_id = controller_ids[admin]}));
  holds_saves = false;
  pass();
  EXPECT_EQ(write_access.at(queue), WriteAccess::kGranted);
}

TEST_F(NvmeControl, all_queues_of_a_standby_may_write_once_the_active_path_has_ended) {
  add_port(TransportType::kTcp, "127.0.0.1");
  const ConnectionId active_queue = add_queue(connect({}, open(2)));
  const ConnectionId admin = connect({});
  const ConnectionId asking = add_queue(admin);
  control.nvme->on_write_wanted(asking);
  pass();
  pass(2s);
  const ConnectionId late = add_queue(admin, 2);
  for (const auto id : {asking, late}) EXPECT_EQ(write_access.at(id), WriteAccess::kStandby);
  finish_closing(active_queue);
  pass(1s);  // It has neither notices nor keep-alives.
  for (const auto id : {asking, late}) EXPECT_EQ(write_access.at(id), WriteAccess::kGranted);
  EXPECT_TRUE(has_logged("no guard against a late write"));
}

TEST_F(NvmeControl, a_takeover_lets_the_host_finish_and_shut_down_the_active_path) {
  add_port(TransportType::kTcp, "127.0.0.1");
  const ConnectionId active = connect({}, open(2));
  const ConnectionId active_queue = add_queue(active);
  control.nvme->on_write_wanted(add_queue(connect({})));
  pass();
  pass(1999ms);
  EXPECT_TRUE(closed.empty());
  finish_closing(active_queue);
  EXPECT_FALSE(has_logged("generation 2"));
  configure(active, kShuttingDown);
  EXPECT_EQ(controller_status(active), 9U);
  EXPECT_TRUE(has_logged("for writing, generation 2"));
}

// A standby whose write has fenced the active path, which has yet to close.
class NvmeTakeover : public ControlRig {
 protected:
  static constexpr nvme::Command kEnableNotices{.opcode = 0x09, .cdw10 = 0x0b, .cdw11 = 0x800},
      kRequestEvent{.opcode = 0x0c}, kKeepAlive{.opcode = 0x18},
      kReadAnaLog{.opcode = 0x02, .sgl = {0, 0x5aULL << 56 | 48}, .cdw10 = 11 << 16 | 0x0c};

  NvmeTakeover() {
    add_port(TransportType::kTcp, "127.0.0.1");
    active_queue_ = add_queue(connect({}, open(2)));
    admin_ = connect({.keep_alive_ms = 5000});
    queue_ = add_queue(admin_);
    control.nvme->on_write_wanted(queue_);
    pass();
    pass(2s);
  }
  bool may_write() const { return write_access.at(queue_) == WriteAccess::kGranted; }

  ConnectionId active_queue_, admin_, queue_;
};

TEST_F(NvmeTakeover, writes_wait_for_the_answer_to_a_notice_that_follows_the_fence) {
  send(admin_, kEnableNotices);
  EXPECT_FALSE(send(admin_, kRequestEvent));
  finish_closing(active_queue_);
  EXPECT_EQ(replies.at(admin_).result, 0x0c0302U);
  for (const auto& old : {kReadAnaLog, kKeepAlive, kKeepAlive}) send(admin_, old);
  EXPECT_FALSE(may_write());
  send(admin_, kRequestEvent);
  EXPECT_TRUE(may_write());
}

TEST_F(NvmeTakeover, the_notice_waits_for_a_host_that_is_still_setting_up) {
  finish_closing(active_queue_);
  EXPECT_EQ(answered(send(admin_, kReadAnaLog)).status, kAccepted);
  pass(5s);
  send(admin_, kEnableNotices);
  EXPECT_EQ(answered(send(admin_, kRequestEvent)).result, 0x0c0302U);
  EXPECT_FALSE(may_write());
  send(admin_, kRequestEvent);
  EXPECT_TRUE(may_write());
}

TEST_F(NvmeTakeover, a_host_without_notices_answers_with_two_keep_alives) {
  send(admin_, kKeepAlive);
  finish_closing(active_queue_);
  send(admin_, kKeepAlive);
  EXPECT_FALSE(may_write());
  send(admin_, kKeepAlive);
  EXPECT_TRUE(may_write());
}

TEST_F(NvmeTakeover, another_path_waits_while_the_host_is_still_setting_this_one_up) {
  finish_closing(active_queue_);
  control.nvme->on_write_wanted(add_queue(connect({}, open(2))));
  pass(5s);
  for (int i = 0; i < 2; ++i) send(admin_, kKeepAlive);
  pass(1s);
  EXPECT_TRUE(may_write() && !closed.contains(queue_));
  send(admin_, kEnableNotices);
  pass(1s);
  pass(2s);
  EXPECT_TRUE(closed.contains(queue_));
}

TEST_F(NvmeTakeover, a_host_that_does_not_answer_has_to_reconnect) {
  send(admin_, kKeepAlive);
  send(admin_, kEnableNotices);
  finish_closing(active_queue_);
  pass(9s);
  send(admin_, kKeepAlive);
  EXPECT_FALSE(closed.contains(queue_));
  pass(1s);
  EXPECT_TRUE(closed.contains(queue_) && !may_write());
  EXPECT_TRUE(has_logged("has not answered for 10 s after a failover"));
  finish_closing(queue_);
  EXPECT_EQ(write_access.at(add_queue(connect({}))), WriteAccess::kGranted);
}

TEST_F(NvmeControl, a_shutdown_during_a_takeover_follows_it) {
  add_port(TransportType::kTcp, "127.0.0.1");
  const ConnectionId active_queue = add_queue(connect({}, open(2)));
  const ConnectionId admin = connect({});
  const ConnectionId queue = add_queue(admin);
  control.nvme->on_write_wanted(queue);
  pass();
  pass(2s);
  configure(admin, kShuttingDown);
  finish_closing(queue);
  finish_closing(active_queue);
  EXPECT_EQ(controller_status(admin), 9U);
  EXPECT_FALSE(volume_status().claim);
}

TEST_F(NvmeControl, an_nqn_stays_with_the_volume_whose_identity_gives_it) {
  const ConnectionId admin = connect({});
  set_access({.nvme = {{"b", {kVolumeNqn, {}}}}});
  add_volume("a", 1);
  add_volume("b", 2);
  EXPECT_EQ(control.nvme->nqn_of("v"), kVolumeNqn);
  EXPECT_EQ(control.nvme->nqn_of("a") + control.nvme->nqn_of("b"), "");
  EXPECT_TRUE(has_logged("volume a is not offered to NVMe hosts, because volume v has the same"));
  EXPECT_TRUE(has_logged("volume b is not offered"));
  EXPECT_FALSE(closed.contains(admin));
}

TEST_F(NvmeControl, discovery_gives_addresses_that_the_host_can_reach) {
  const exports::Offers no_pool;
  Admission admission(no_pool);
  Subsystems subsystems(control.volumes, admission, {});
  std::uint16_t id = 0;
  for (const char* address : {"127.0.0.1", "0.0.0.0", "::", "192.0.2.9"}) {
    subsystems.add_port({++id, TransportType::kTcp, test::must(os::parse_ip(address, 1))});
  }
  subsystems.add_port({++id, TransportType::kRdma, test::must(os::parse_ip("0.0.0.0", 1))});
  subsystems.update();
  const auto shown = [&](std::uint16_t port_id, const char* reached) {
    std::string text;
    const Host host{{port_id, TransportType::kTcp, test::must(os::parse_ip(reached, 1))}};
    for (const DiscoveryEntry& entry : subsystems.discovery_entries(host)) {
      if (entry.subsystem_nqn == kVolumeNqn)
        text += fmt::format("{}={} ", entry.port_id, entry.host);
    }
    return text;
  };
  EXPECT_EQ(shown(1, "127.0.0.1"), "1=127.0.0.1 2=127.0.0.1 3=127.0.0.1 4=192.0.2.9 ");
  EXPECT_EQ(shown(2, "192.0.2.1"), "2=192.0.2.1 3=192.0.2.1 4=192.0.2.9 5=192.0.2.1 ");
  EXPECT_EQ(shown(3, "fe80::1%1"), "3=fe80::1 4=192.0.2.9 ");
}

TEST(ControllerIds, are_unique_valid_and_bounded_whatever_the_random_numbers) {
  ControllerIds ids;
  EXPECT_EQ(ids.take({}, 0xffee), 0xffef);
  EXPECT_EQ(ids.take({}, 0xffee), 1);
  for (std::uint64_t i = 2; i < ControllerIds::kMost; ++i) ASSERT_TRUE(ids.take({}, i));
  EXPECT_FALSE(ids.take({}, 0));
  ids.give_back(1);
  EXPECT_EQ(ids.take({}, 0), 1);
}

}  // namespace
}  // namespace farblock::target::nvmf
