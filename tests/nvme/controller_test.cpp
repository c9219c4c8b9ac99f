// A controller's properties, reset and shutdown, features and events.
#include "nvme/admin_rig.h"

namespace farblock::target::nvmf {
namespace {

using Properties = AdminRig;

TEST_F(Properties, they_give_the_version_and_the_limits) {
  const std::uint64_t capabilities = property(0).result;
  EXPECT_EQ(capabilities & 0xffff, 127U);
  EXPECT_EQ(capabilities >> 37 & 0xff, 1U);                     // Only the NVM command set.
  EXPECT_EQ(property(0x68).result, capabilities >> 24 & 0xff);  // Or else Linux warns.
  EXPECT_EQ(property(0x08).result, 0x20000U);
  EXPECT_EQ(property(kCc).result, kEnable);
}

TEST_F(Properties, a_wrong_offset_size_or_value_is_refused) {
  EXPECT_EQ(property(0x24).status, kInvalidField);
  EXPECT_EQ(run(0x7f, 4, {0, 0}).status, kInvalidField);
  EXPECT_EQ(run(0x7f, 4, {1, kCsts}).status, kInvalidField);
  EXPECT_EQ(run(0x7f, 0, {0, kCsts, 0}).status, kInvalidField);
  EXPECT_EQ(configure(kEnable | 1 << 7), kInvalidField);  // Pages of 8 KiB.
  EXPECT_EQ(run(0x7f, 8).status, kInvalidOpcode);         // Disconnect.
  EXPECT_TRUE(controller_->is_ready());
}

TEST_F(Properties, admin_commands_fail_until_the_controller_is_enabled) {
  controller_.emplace(info_, *this);
  EXPECT_EQ(property(kCsts).result, 0U);
  EXPECT_EQ(identify(1).status, kSequenceError);
  EXPECT_EQ(run(0x0c).status, kSequenceError);
  EXPECT_FALSE(controller_->is_ready());
  configure(kEnable);
  EXPECT_EQ(property(kCsts).result, 1U);
  EXPECT_EQ(identify(1).status, kOk);
}

TEST_F(Properties, a_shutdown_is_complete_only_after_the_flush) {
  configure(kEnable | kShutDown);
  configure(kEnable | kShutDown);
  EXPECT_EQ(calls_, "shutdown ");
  EXPECT_EQ(property(kCsts).result, 0b0101U);
  EXPECT_FALSE(controller_->is_ready());
  controller_->finish_shutdown(true);
  EXPECT_EQ(property(kCsts).result, 0b1001U);
  configure(kEnable);
  EXPECT_FALSE(controller_->is_ready());  // That takes a reset.
}

TEST_F(Properties, a_failed_flush_is_a_fatal_status_and_no_complete_shutdown) {
  configure(kEnable | kShutDown);
  controller_->finish_shutdown(false);
  EXPECT_EQ(property(kCsts).result, 0b0111U);
}

TEST_F(Properties, a_reset_ends_only_when_the_queues_are_gone_and_restores_the_defaults) {
  set_feature(0x07, 0);
  controller_->on_io_queue_connected();
  const std::uint16_t waiting = request_event();
  configure(0);
  EXPECT_EQ(calls_, "reset ");
  EXPECT_EQ(replies_.at(waiting).status, nvme::Status{0x4008});
  EXPECT_EQ(property(kCsts).result, 1U);
  configure(kEnable);
  EXPECT_EQ(property(kCsts).result, 0U);
  EXPECT_FALSE(controller_->is_ready());
  controller_->finish_reset();
  EXPECT_EQ(property(kCsts).result, 1U);
  EXPECT_EQ(controller_->io_queues(), nvme::kMaxIoQueues);
  EXPECT_EQ(set_feature(0x07, 0).status, kOk);
}

TEST_F(Properties, a_reset_during_a_shutdown_lets_no_queue_in_before_the_flush_has_ended) {
  configure(kEnable | kShutDown);
  configure(kShutDown);
  controller_->finish_reset();
  configure(kEnable);
  EXPECT_EQ(calls_, "shutdown reset ");
  EXPECT_FALSE(controller_->is_ready());
  EXPECT_EQ(property(kCsts).result, 0U);
  controller_->finish_shutdown(true);
  EXPECT_TRUE(controller_->is_ready());
  EXPECT_EQ(property(kCsts).result, 1U);
}

TEST_F(Properties, a_discovery_controller_resets_and_shuts_down_by_itself) {
  start_discovery();
  configure(kEnable | kShutDown);
  EXPECT_EQ(property(kCsts).result, 0b1001U);
  configure(0);
  EXPECT_EQ(property(kCsts).result, 0U);
  EXPECT_EQ(calls_, "");
}

using FeatureCommands = AdminRig;

TEST_F(FeatureCommands, the_write_cache_cannot_be_turned_off) {
  EXPECT_EQ(set_feature(0x06, 0).status, nvme::Status{0x410e});
  EXPECT_EQ(set_feature(0x06, 1).status, kOk);
  EXPECT_EQ(get_feature(0x06).result, 1U);
  EXPECT_EQ(get_feature(0x306).result, 0U);  // Not changeable.
}

TEST_F(FeatureCommands, the_number_of_queues_is_limited_and_is_fixed_once_one_has_connected) {
  EXPECT_EQ(set_feature(0x07, 0xfffefffe).result, 0x7f007fU);
  EXPECT_EQ(set_feature(0x07, 0xffff).status, kInvalidField);
  EXPECT_EQ(set_feature(0x07, 0x30003).result, 0x30003U);
  EXPECT_EQ(get_feature(0x107).result, 0x7f007fU);  // The default.
  controller_->on_io_queue_connected();
  EXPECT_EQ(set_feature(0x07, 0).status, kSequenceError);
  EXPECT_EQ(controller_->io_queues(), 4U);
}

TEST_F(FeatureCommands, a_keep_alive_and_a_new_timeout_restart_the_timer) {
  EXPECT_EQ(run(0x18).status, kOk);
  set_feature(0x0f, 101);
  EXPECT_EQ(calls_, "keep-alive keep-alive ");
  EXPECT_EQ(controller_->keep_alive_timeout(), std::chrono::milliseconds(200));
  set_feature(0x0f, 0xffffffff);
  EXPECT_EQ(get_feature(0x0f).result, 4294967200U);
}

TEST_F(FeatureCommands, the_host_id_is_that_of_connect) {
  EXPECT_EQ(number_at(run(0x0a, 0, {0x81, 1}, 16), 0, 8), 9U);
  EXPECT_EQ(run(0x0a, 0, {0x81, 0}, 8).status, kInvalidField);
  EXPECT_EQ(set_feature(0x81, 1).status, kSequenceError);
}

TEST_F(FeatureCommands, nothing_is_saved_and_no_unknown_event_is_enabled) {
  EXPECT_EQ(set_feature(0x8000000f, 1000).status, nvme::Status{0x410d});
  EXPECT_EQ(set_feature(0x0b, 1 << 9).status, kInvalidField);
  EXPECT_EQ(set_feature(0x0b, 0x91f).status, kOk);  // As SPDK sets it.
  EXPECT_EQ(run(0x0a, 2, {0x05}).status, kInvalidNamespace);
}

using Events = AdminRig;
constexpr std::uint64_t kNamespaceChanged = 0x040002, kAnaChanged = 0x0c0302;

TEST_F(Events, growth_is_reported_once_until_the_host_has_read_the_list) {
  set_feature(0x0b, 0x900);
  const std::uint16_t first = request_event();
  const auto grow = [this] {
    state_.size_bytes *= 2;
    controller_->refresh();
  };
  controller_->refresh();
  EXPECT_FALSE(replies_.contains(first));
  grow();
  EXPECT_EQ(replies_.at(first).result, kNamespaceChanged);
  const std::uint16_t second = request_event();
  EXPECT_EQ(number_at(log_page(0x04 | kRetainEvent, 4096), 0, 8), 1U);
  grow();
  EXPECT_EQ(number_at(log_page(0x04, 4096), 0, 8), 1U);
  EXPECT_EQ(number_at(log_page(0x04, 4096), 0, 8), 0U);
  EXPECT_FALSE(replies_.contains(second));
  grow();
  EXPECT_EQ(replies_.at(second).result, kNamespaceChanged);
}

TEST_F(Events, a_change_before_the_host_has_enabled_its_notice_is_not_lost) {
  const std::uint64_t count = number_at(log_page(0x0c, 52), 0, 8);
  const std::uint16_t request = request_event();
  state_.optimized = false;
  controller_->refresh();
  EXPECT_FALSE(replies_.contains(request));
  set_feature(0x0b, 0x900);
  EXPECT_EQ(replies_.at(request).result, kAnaChanged);
  EXPECT_EQ(number_at(log_page(0x0c, 52), 0, 8), count + 1);
}

TEST_F(Events, two_changes_take_two_requests) {
  set_feature(0x0b, 0x900);
  state_.optimized = false;
  state_.write_protected = true;
  controller_->refresh();
  EXPECT_EQ(run(0x0c).result, kNamespaceChanged);
  EXPECT_EQ(run(0x0c).result, kAnaChanged);
}

TEST_F(Events, a_new_discovery_entry_is_reported_and_raises_the_generation) {
  start_discovery();
  set_feature(0x0b, 1U << 31);
  const std::uint64_t generation = number_at(log_page(0x70, 1024), 0, 8);
  const std::uint16_t request = request_event();
  controller_->refresh();
  EXPECT_FALSE(replies_.contains(request));
  entries_.emplace_back();
  controller_->refresh();
  EXPECT_EQ(replies_.at(request).result, 0x70f002U);
  EXPECT_EQ(number_at(log_page(0x70, 1024), 0, 8), generation + 1);
}

TEST_F(Events, a_probe_needs_a_request_that_follows_its_notice) {
  set_feature(0x0b, 0x900);
  state_.optimized = false;
  controller_->refresh();
  EXPECT_EQ(run(0x0c).result, kAnaChanged);  // This masks the next.
  controller_->probe_host();
  EXPECT_EQ(run(0x0c).result, kAnaChanged);
  EXPECT_FALSE(controller_->has_answered_probe());
  EXPECT_FALSE(replies_.contains(request_event()));
  EXPECT_TRUE(controller_->has_answered_probe());
}

TEST_F(Events, one_request_can_wait_and_can_be_aborted) {
  EXPECT_EQ(number_at(identify(1), 259, 1), 0U);
  const std::uint32_t last = request_event();
  EXPECT_EQ(run(0x0c).status, nvme::Status{0x4105});
  EXPECT_EQ(run(0x08, 0, {last << 16 | 1}).result, 1U);  // Of another queue.
  EXPECT_FALSE(replies_.contains(last));
  EXPECT_EQ(run(0x08, 0, {last << 16}).result, 0U);
  EXPECT_EQ(replies_.at(last).status, nvme::Status{0x0007});
  EXPECT_EQ(run(0x08, 0, {last << 16}).result, 1U);
}

}  // namespace
}  // namespace farblock::target::nvmf
