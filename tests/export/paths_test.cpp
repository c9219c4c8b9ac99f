// The roles of stateless clients, and what a target remembers for them.
#include "export/flush_ledger.h"
#include "scripted_target.h"

namespace farblock::exports {
namespace {

using namespace std::chrono_literals;

class Paths : public ::testing::Test {
 protected:
  // Another writer comes, when the claim has lapsed, and leaves.
  static void let_another_write(ScriptedTarget& on) {
    on.wait(Claim::kKeptForStateless);
    const auto other = on.native("other");
    ASSERT_OK(on.replies.at(other));
    on.ask(other, DetachRequest{});
  }

  QueueGrant open_queue(std::uint64_t client) {
    return test::must(target.sessions().open_queue(target.attached(client).session, 8));
  }
  void close_queue(const QueueGrant& grant) {
    target.sessions().on_queue_closed(grant.session);
    target.settle();
  }
  void write(std::uint64_t client) {
    const QueueGrant grant = open_queue(client);
    ASSERT_TRUE(grant.flushes->note_write(grant.volume->failed_syncs()));
    close_queue(grant);
  }
  bool flush_fails(std::uint64_t client) {
    const QueueGrant grant = open_queue(client);
    FlushLedger& ledger = *grant.flushes;
    const std::uint64_t loss = ledger.end_flush(ledger.begin_flush(), Errc::kOk,
                                                grant.volume->failed_syncs(), grant.session);
    close_queue(grant);
    return loss != 0;
  }
  void restart_machine() {
    ++target.boot;
    target.restart();
  }

  ScriptedTarget target;
};

TEST_F(Paths, a_reconnect_is_answered_only_when_the_old_queues_have_closed) {
  const auto old = target.host("h");
  const QueueGrant queue = open_queue(old);
  const auto again = target.host("h");
  EXPECT_TRUE(target.evicted.contains(old));
  EXPECT_FALSE(target.replies.contains(again));
  close_queue(queue);
  EXPECT_EQ(target.role(again), Role::kActive);
}

TEST_F(Paths, a_takeover_ends_the_other_paths_and_grants_no_write_before_they_have_closed) {
  const auto active = target.host("h", "a");
  const auto standby = target.host("h", "b");
  const auto third = target.host("h", "c");
  ASSERT_EQ(target.role(standby), Role::kStandby);
  const std::uint64_t session = target.attached(standby).session;
  const QueueGrant queue = open_queue(active);
  target.ask(standby, TakeOverRequest{});
  EXPECT_EQ(target.evicted, (std::set{active, third}));
  EXPECT_FALSE(target.replies.contains(standby));
  EXPECT_FALSE(test::must(target.sessions().open_queue(session, 8)).writable);
  close_queue(queue);
  EXPECT_EQ(target.role(standby), Role::kActive);
  EXPECT_TRUE(open_queue(standby).writable);
  EXPECT_EQ(target.saved.generation, 2U);
}

TEST_F(Paths, a_standby_is_not_answered_before_the_claim_is_saved) {
  target.holds_tasks = true;
  target.host("h", "a");
  const auto standby = target.host("h", "b");
  EXPECT_TRUE(target.replies.empty());
  target.holds_tasks = false;
  target.settle();
  EXPECT_EQ(target.role(standby), Role::kStandby);
}

TEST_F(Paths, a_standby_holds_the_claim_until_it_leaves_too) {
  const auto active = target.host("h", "a");
  const auto standby = target.host("h", "b");
  target.ask(active, LeaveRequest{});
  target.wait(1min);
  EXPECT_TRUE(test::failed_with(target.replies.at(target.native("other")), Errc::kBusy, "by h"));
  EXPECT_EQ(target.role(target.host("second")), Role::kProtected);
  target.ask(standby, LeaveRequest{});
  EXPECT_FALSE(target.saved.claimed);
}

TEST_F(Paths, force_ends_every_path_and_the_host_stays_out_until_it_has_left_all) {
  const std::set paths{target.host("h", "a"), target.host("h", "b")};
  target.ask(target.native("other", true), DetachRequest{});
  EXPECT_EQ(target.evicted, paths);
  target.restart();
  const auto first = target.host("h", "a");
  const auto second = target.host("h", "b");
  EXPECT_NE(target.attached(first).why_protected.find("superseded"), std::string::npos);
  target.ask(first, LeaveRequest{});
  const auto third = target.host("h", "a");
  EXPECT_EQ(target.role(third), Role::kProtected);
  for (const auto path : {second, third}) target.ask(path, LeaveRequest{});
  target.restart();
  EXPECT_EQ(target.role(target.host("h")), Role::kActive);
}

TEST_F(Paths, a_host_that_has_left_in_order_is_not_superseded) {
  target.ask(target.host("h"), LeaveRequest{});
  let_another_write(target);
  EXPECT_EQ(target.role(target.host("h")), Role::kActive);
}

TEST_F(Paths, a_migrated_guest_does_not_go_on_with_what_a_host_has_written) {
  target.ask(target.host("h"), LeaveRequest{});
  const AttachRequest arrival{.initiator = "bridge",
                              .write = true,
                              .conditions = AttachConditions{.started_at = 1, .migrated = true}};
  EXPECT_TRUE(test::failed_with(target.replies.at(target.attach(arrival)), Errc::kDataLost));
}

TEST_F(Paths, a_reconnect_that_cannot_be_saved_does_not_release_the_claim) {
  target.cut(target.host("h"));
  target.fails_saves = true;
  EXPECT_TRUE(test::failed_with(target.replies.at(target.host("h")), Errc::kIo));
  target.fails_saves = false;
  let_another_write(target);
  EXPECT_EQ(target.role(target.host("h")), Role::kProtected);
}

TEST_F(Paths, after_a_start_the_claim_is_kept_for_its_host_for_20_s) {
  target.host("h");
  target.restart();
  target.wait(19s);
  EXPECT_TRUE(test::failed_with(target.replies.at(target.native("other")), Errc::kBusy, "kept"));
  EXPECT_EQ(target.role(target.host("second")), Role::kProtected);
  target.wait(1s);
  EXPECT_EQ(target.role(target.host("second")), Role::kActive);
  target.restart();
  EXPECT_OK(target.replies.at(target.native("other", true)));
}

TEST_F(Paths, no_number_of_superseded_hosts_lets_one_back_in_unasked) {
  constexpr std::size_t kHosts = 3 * Superseded::kMaxExact;
  for (std::size_t i = 0; i < kHosts; ++i) {
    const std::string name = fmt::format("h{}", i);
    auto client = target.host(name);
    if (target.role(client) == Role::kProtected) {  // It shares the bit of an older one.
      target.ask(client, LeaveRequest{});
      client = target.host(name);
    }
    ASSERT_EQ(target.role(client), Role::kActive);
    target.cut(client);
    let_another_write(target);
  }
  target.restart();
  for (std::size_t i = 0; i < kHosts; ++i) {
    EXPECT_EQ(target.role(target.host(fmt::format("h{}", i))), Role::kProtected) << i;
  }
  target.ask(target.host("h0"), LeaveRequest{});
  EXPECT_EQ(target.role(target.host("h0")), Role::kActive);
}

TEST_F(Paths, on_a_shared_volume_only_the_paths_of_one_host_fence_each_other) {
  target.volume->facts.shared = true;
  const auto active = target.host("h", "a");
  const auto standby = target.host("h", "b");
  EXPECT_EQ(target.role(target.host("second")), Role::kActive);
  target.ask(standby, TakeOverRequest{});
  EXPECT_EQ(target.evicted, std::set{active});
  restart_machine();
  EXPECT_TRUE(flush_fails(target.host("h")));
  EXPECT_TRUE(flush_fails(target.host("second")));
  EXPECT_FALSE(flush_fails(target.host("third")));
}

TEST_F(Paths, a_readers_key_is_protected_and_a_listed_host_writes_without_one) {
  target.sessions().set_acl({{{"disk", {.readers = {"r"}, .writers = {"w"}}}}, true, true});
  EXPECT_EQ(target.role(target.attach(PathRequest{"h"}, {.key_name = "r"})), Role::kProtected);
  EXPECT_EQ(target.role(target.attach(PathRequest{"h"}, {.writer_of = "disk"})), Role::kActive);
}

TEST_F(Paths, a_restart_of_the_machine_fails_a_flush_and_one_of_the_process_does_not) {
  write(target.host("h"));
  target.restart();
  EXPECT_FALSE(flush_fails(target.host("h")));
  restart_machine();
  target.restart();
  const auto client = target.host("h");
  EXPECT_TRUE(flush_fails(client));
  EXPECT_FALSE(flush_fails(client));
}

TEST_F(Paths, a_session_that_has_ended_is_flushed_so_that_no_later_restart_fails_a_flush) {
  const auto lost = target.host("h");
  write(lost);
  target.cut(lost);
  restart_machine();
  const auto stopped = target.host("h");
  EXPECT_FALSE(flush_fails(stopped));
  write(stopped);
  target.holds_tasks = true;
  target.sessions().stop();
  target.settle();
  EXPECT_FALSE(target.sessions().idle());
  target.holds_tasks = false;
  target.settle();
  EXPECT_TRUE(target.sessions().idle());
  restart_machine();
  EXPECT_FALSE(flush_fails(target.host("h")));
}

TEST_F(Paths, a_failed_flush_at_a_leave_is_reported_to_the_next_session_once) {
  const auto first = target.host("h");
  write(first);
  target.fails_flushes = true;
  target.ask(first, LeaveRequest{});
  EXPECT_OK(target.replies.at(first));
  target.fails_flushes = false;
  target.restart();
  const auto second = target.host("h");
  EXPECT_TRUE(flush_fails(second));
  target.ask(second, LeaveRequest{});
  EXPECT_FALSE(flush_fails(target.host("h")));
}

TEST_F(Paths, a_failure_that_the_host_may_not_have_seen_is_repeated_after_a_reconnect) {
  const auto first = target.host("h");
  write(first);
  ++target.volume->failures;
  EXPECT_TRUE(flush_fails(first));
  EXPECT_TRUE(flush_fails(target.host("h")));
}

TEST_F(Paths, a_path_expects_the_old_volume_under_an_alias_until_it_has_seen_the_new_one) {
  const test::Scratch folder;
  target.state_folder = folder.path();
  const auto expects_other = [&](const char* name, const char* path, bool confirms = false) {
    const auto client = target.attach(PathRequest{name, path, "alias"});
    if (confirms) target.sessions().confirm_volume({0, client});
    target.settle();
    return target.attached(client).expects_other_volume;
  };
  target.restart();
  EXPECT_FALSE(expects_other("h", "a"));
  EXPECT_FALSE(expects_other("h", "b"));
  ++target.volume->facts.identity;
  target.saved = {};
  target.restart();
  EXPECT_TRUE(expects_other("h", "a"));
  EXPECT_TRUE(expects_other("h", "a", true));
  EXPECT_FALSE(expects_other("second", "a"));
  target.restart();
  EXPECT_FALSE(expects_other("h", "a"));
  EXPECT_TRUE(expects_other("h", "b"));
  EXPECT_TRUE(expects_other("h", "b with a new address"));
}

class ClusterPaths : public Paths {
 protected:
  ClusterPaths() { target.volume->cluster = second.volume->cluster = &cluster; }

  ScriptedCluster cluster;
  ScriptedTarget second;
};

TEST_F(ClusterPaths, a_standby_on_another_target_takes_over_only_from_its_own_generation) {
  target.host("h");
  const auto outdated = second.host("h");
  EXPECT_EQ(second.role(outdated), Role::kStandby);
  EXPECT_EQ(target.role(target.host("h")), Role::kActive);
  second.ask(outdated, TakeOverRequest{});
  EXPECT_TRUE(test::failed_with(second.replies.at(outdated), Errc::kFenced));
  const auto standby = second.host("h");
  second.ask(standby, TakeOverRequest{});
  EXPECT_EQ(second.role(standby), Role::kActive);
  EXPECT_EQ(cluster.record.generation, 3U);
}

TEST_F(ClusterPaths, a_superseded_host_is_out_on_every_target_and_can_leave_under_anothers_lock) {
  target.cut(target.host("h"));
  second.wait(Claim::kKeptForStateless);
  const auto other = second.native("other");
  EXPECT_EQ(second.role(second.host("h")), Role::kProtected);
  target.ask(target.host("h"), LeaveRequest{});
  second.ask(other, DetachRequest{});
  const auto back = target.host("h");
  EXPECT_EQ(target.role(back), Role::kActive);
  target.cut(back);
  let_another_write(second);
  EXPECT_EQ(target.role(target.host("h")), Role::kProtected);
}

TEST_F(ClusterPaths, a_standby_is_superseded_though_its_active_path_had_released_the_claim) {
  const auto active = target.host("h");
  const auto standby = second.host("h");
  target.ask(active, LeaveRequest{});
  let_another_write(target);
  second.ask(standby, TakeOverRequest{});
  EXPECT_TRUE(test::failed_with(second.replies.at(standby), Errc::kFenced));
  EXPECT_EQ(second.role(second.host("h")), Role::kProtected);
}

TEST_F(ClusterPaths, a_host_does_not_go_on_with_an_image_that_an_outsider_has_changed) {
  target.cut(target.host("h"));
  cluster.changed_by_outsider = true;
  const auto back = target.host("h");
  EXPECT_EQ(target.role(back), Role::kProtected);
  target.ask(back, LeaveRequest{});
  EXPECT_EQ(target.role(target.host("h")), Role::kActive);
}

TEST_F(ClusterPaths, a_target_that_has_just_started_keeps_the_claim_for_the_host) {
  target.cut(target.host("h"));
  target.restart();
  EXPECT_TRUE(test::failed_with(target.replies.at(target.native("other")), Errc::kBusy, "kept"));
  EXPECT_EQ(target.role(target.host("second")), Role::kProtected);
  EXPECT_EQ(target.role(target.host("h")), Role::kActive);
}

}  // namespace
}  // namespace farblock::exports
