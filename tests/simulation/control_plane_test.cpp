// Orders of events that few seeds come to, played to the control plane by hand.
#include "target/control_plane.h"

#include "os/error.h"
#include "protocol/native/io.h"
#include "simulation/disk.h"
#include "support/testing.h"
#include "volume/cluster_lock.h"

namespace farblock::simulation {
namespace {

// Grants every claim. It stands in for Ceph only so that the test can choose when a call returns.
class ScriptedCluster final : public volume::Volume, public volume::ClusterLock {
 public:
  [[nodiscard]] const volume::Info& info() const override { return info_; }
  volume::ClusterLock* cluster_lock() override { return this; }
  void execute(volume::Request& /*request*/) override { ADD_FAILURE() << "no queue is real"; }

  void watch(Events /*events*/) override {}
  Result<std::uint64_t> take_claim(const ClaimRequest& ask) override {
    FARBLOCK_TRY(note("take " + ask.holder));
    return ++generation_;
  }
  Result<Record> read_claim() override { return Record{.generation = generation_}; }
  Result<> drop_claim(bool released, const std::string& /*note*/) override {
    return note(released ? "release" : "drop");
  }
  Result<> reopen() override { return note("reopen"); }

  std::string last_call;
  std::optional<Errc> next_error;

 private:
  Result<> note(std::string call) {
    last_call = std::move(call);
    if (next_error) return fail(*std::exchange(next_error, std::nullopt), "scripted");
    return {};
  }

  const volume::Info info_{.size_bytes = 4096, .identity = 2};
  std::uint64_t generation_ = 0;
};

constexpr std::uint32_t kWrite = protocol::Attach::kWrite;

class Sessions : public ::testing::Test, private target::ControlPlane::Effects {
 protected:
  Sessions() {
    control.volumes.add(exported_, {});
    control.volumes.add(clustered, {});
  }

  void connect(std::uint64_t id, const char* volume = "disk") {
    control.handler.on_connected({0, id}, {"a peer"}, {});
    ASSERT_OK(ask(id, {.step = protocol::Step::kQuery, .text = volume}).value().status);
  }

  void disconnect(std::uint64_t id) {
    control.handler.on_disconnected({0, id}, "it broke");
    settle();
  }

  std::optional<protocol::Control> ask(std::uint64_t id, const protocol::Control& request) {
    control.handler.on_request({0, id}, request);
    settle();
    return take_reply();
  }
  std::optional<protocol::Control> take_reply() { return std::exchange(reply_, std::nullopt); }

  static protocol::Control attach_request(const char* name, std::uint32_t flags,
                                          std::uint64_t generation = 0) {
    protocol::Control request{.step = protocol::Step::kAttach, .text = name};
    request.set_body(protocol::Attach{1, generation, flags, 0});
    return request;
  }
  protocol::Control attach(std::uint64_t id, std::uint32_t flags, std::uint64_t generation) {
    return ask(id, attach_request("client", flags, generation)).value();
  }

  // A writer of the cluster's volume with one queue; its session.
  std::uint64_t attach_through_cluster(std::uint64_t id) {
    connect(id, "rbd");
    EXPECT_FALSE(ask(id, attach_request("x", kWrite)));
    EXPECT_EQ(finish_job(), "take x");
    const auto attached = take_reply().value().body_as<protocol::Attached>().value();
    EXPECT_EQ(attached.boot, 0U);
    control.handler.on_queue_request({0, 100}, attached.session, {});
    return attached.session;
  }

  void close_queue(std::uint64_t session) {
    control.sessions.on_queue_closed(session);
    settle();
  }

  // The call to the cluster that the control plane was waiting for; empty if there was none.
  std::string finish_job() {
    if (!job_) return "";
    std::exchange(job_, {})()();
    settle();
    return cluster->last_call;
  }

  void fail_a_sync() {
    const auto queue = test::must(volume::IoChannel::create());
    volume::Request flush{.operation = block::Op::kFlush};
    disk_->open(process_);
    disk_->fails_next_sync = true;
    queue->start(*disk_, flush);
    world_.run(1s);
    ASSERT_TRUE(queue->poll());
    control.volumes.on_sync_failed(exported_->id);
  }

  // Whether the control plane saves at `now`. If so, that ends with `outcome`.
  bool saves_at(TimePoint now, const Result<>& outcome) {
    due = control.advance(now);
    if (saving_ == 0) return false;
    control.volumes.on_saved(std::exchange(saving_, 0), outcome);
    due = control.advance(now);
    return true;
  }
  void settle(TimePoint now = {}) { saves_at(now, {}); }

  std::size_t hung_up = 0;
  std::optional<Result<exports::QueueGrant>> admitted;
  TimePoint due;
  const std::shared_ptr<ScriptedCluster> cluster = std::make_shared<ScriptedCluster>();
  const std::shared_ptr<exports::ExportedVolume> clustered =
      test::must(exports::ExportedVolume::create({"rbd", cluster}));
  target::ControlPlane control{{.control_timeout = 5s}, 1, *this};

 private:
  void reply(exports::ConnectionId /*id*/, protocol::Control given) override {
    reply_ = std::move(given);
  }
  void hang_up(exports::ConnectionId /*id*/) override { ++hung_up; }
  void admit(exports::ConnectionId /*id*/, Result<exports::QueueGrant> grant) override {
    admitted = std::move(grant);
  }
  void close_queues(std::uint64_t /*session*/) override {}
  void save(const exports::ExportedVolume& volume, const exports::VolumeState& /*state*/) override {
    saving_ = volume.id;
  }
  void run(Job job) override {
    EXPECT_FALSE(std::exchange(job_, std::move(job))) << "two calls to the cluster at once";
  }
  void session_over() override {}
  std::uint64_t random_id() override { return world_.draw(); }

  World world_{1, false};
  Model model_{world_, false};
  Process process_{world_};
  const std::shared_ptr<SimDisk> disk_ = std::make_shared<SimDisk>(world_, model_);
  const std::shared_ptr<exports::ExportedVolume> exported_ =
      test::must(exports::ExportedVolume::create({"disk", disk_}));
  std::optional<protocol::Control> reply_;
  Job job_;
  std::uint64_t saving_ = 0;
};

TEST_F(Sessions, a_delayed_attach_does_not_supersede_the_writer_that_sent_it) {
  connect(1);
  connect(2);
  const auto attached = attach(2, kWrite, 0).body_as<protocol::Attached>();
  ASSERT_TRUE(attached);
  disconnect(2);
  EXPECT_EQ(attach(1, kWrite, 0).status, Errc::kBusy);
  connect(3);
  EXPECT_OK(attach(3, kWrite, attached->generation).status);
}

TEST_F(Sessions, a_delayed_attach_does_not_fence_a_later_session_of_its_name) {
  connect(1);
  connect(2);
  ASSERT_OK(attach(2, 0, 0).status);
  EXPECT_EQ(attach(1, 0, 0).status, Errc::kBusy);
  EXPECT_EQ(hung_up, 0U);
}

TEST_F(Sessions, a_failed_sync_that_could_not_be_recorded_is_recorded_later) {
  fail_a_sync();
  ASSERT_TRUE(saves_at({}, fail(Errc::kNoSpace, "no space")));
  EXPECT_FALSE(saves_at({}, {}));
  ASSERT_LT(due, TimePoint(10s));
  EXPECT_TRUE(saves_at(due, {}));
  EXPECT_EQ(due, TimePoint::max());
}

TEST_F(Sessions, a_session_has_no_more_queues_than_the_limit) {
  connect(1);
  const std::uint64_t session = attach(1, 0, 0).body_as<protocol::Attached>().value().session;
  const auto add_queue = [&] {
    control.handler.on_queue_request({0, 2}, session, {});
    return admitted.value();
  };
  for (std::uint32_t i = 0; i < protocol::kMaxQueues; ++i) ASSERT_OK(add_queue());
  EXPECT_TRUE(test::failed_with(add_queue(), Errc::kNoResources, "at most 256 queues"));
  close_queue(session);
  EXPECT_OK(add_queue());
}

TEST_F(Sessions, a_generation_that_is_not_on_record_is_refused_and_locks_nobody_out) {
  connect(1);
  EXPECT_EQ(attach(1, kWrite, UINT64_MAX).status, Errc::kFenced);
  EXPECT_EQ(attach(1, kWrite, 1).status, Errc::kFenced);
  EXPECT_EQ(attach(1, kWrite, 0).body_as<protocol::Attached>().value().generation, 1U);
}

TEST_F(Sessions, a_silent_cluster_delays_no_other_volume_and_its_failure_is_worth_a_retry) {
  connect(1, "rbd");
  EXPECT_FALSE(ask(1, attach_request("x", kWrite)));
  connect(2);
  EXPECT_OK(attach(2, kWrite, 0).status);
  cluster->next_error = Errc::kIo;
  EXPECT_EQ(finish_job(), "take x");
  EXPECT_EQ(take_reply().value().status, Errc::kRefused);
}

TEST_F(Sessions, a_stop_waits_for_a_claim_that_the_cluster_has_yet_to_answer) {
  connect(1, "rbd");
  EXPECT_FALSE(ask(1, attach_request("x", kWrite)));
  control.sessions.stop();
  settle();
  EXPECT_FALSE(control.sessions.idle());
  EXPECT_EQ(finish_job(), "take x");
  EXPECT_FALSE(control.sessions.idle());
  EXPECT_EQ(finish_job(), "drop");
  EXPECT_TRUE(control.sessions.idle());
}

TEST_F(Sessions, a_stop_waits_for_a_resize) {
  connect(1, "rbd");
  protocol::Control resize{.step = protocol::Step::kResize};
  resize.set_body(protocol::Resize{4096});
  EXPECT_FALSE(ask(1, resize));
  control.sessions.stop();
  settle();
  EXPECT_FALSE(control.sessions.idle());
  finish_job();
  EXPECT_TRUE(control.sessions.idle());
}

TEST_F(Sessions, a_detach_is_answered_only_when_the_cluster_has_let_go) {
  close_queue(attach_through_cluster(1));
  ASSERT_TRUE(ask(1, {.step = protocol::Step::kDrain}));
  EXPECT_FALSE(ask(1, {.step = protocol::Step::kDetach}));
  EXPECT_EQ(finish_job(), "release");
  EXPECT_OK(take_reply().value().status);
  EXPECT_TRUE(control.sessions.idle());
}

TEST_F(Sessions, a_lost_writers_lock_is_kept_until_its_requests_have_ended) {
  const std::uint64_t session = attach_through_cluster(1);
  disconnect(1);
  connect(2, "rbd");
  EXPECT_FALSE(ask(2, attach_request("y", kWrite)));
  EXPECT_EQ(finish_job(), "");
  close_queue(session);
  EXPECT_EQ(finish_job(), "drop");
  EXPECT_EQ(finish_job(), "take y");
  EXPECT_OK(take_reply().value().status);
}

TEST_F(Sessions, a_claim_that_is_granted_to_a_client_that_left_still_fences_the_writer) {
  const std::uint64_t session = attach_through_cluster(1);
  connect(2, "rbd");
  EXPECT_FALSE(ask(2, attach_request("y", kWrite | protocol::Attach::kForce)));
  disconnect(2);
  EXPECT_EQ(finish_job(), "take y");
  EXPECT_EQ(hung_up, 1U);
  close_queue(session);
  EXPECT_EQ(finish_job(), "drop");
}

TEST_F(Sessions, a_target_that_was_shut_out_ends_its_sessions_before_it_reopens) {
  const std::uint64_t session = attach_through_cluster(1);
  connect(2, "rbd");
  ASSERT_OK(attach(2, 0, 0).status);
  control.volumes.on_lost(clustered->id, "blocklisted");
  control.handler.on_connected({0, 3}, {"a peer"}, {});
  EXPECT_EQ(ask(3, {.step = protocol::Step::kQuery, .text = "rbd"}).value().status, Errc::kRefused);
  EXPECT_EQ(hung_up, 2U);
  EXPECT_EQ(finish_job(), "");
  close_queue(session);
  cluster->next_error = Errc::kTimedOut;
  EXPECT_EQ(finish_job(), "reopen");
  EXPECT_EQ(finish_job(), "");
  settle(due);
  EXPECT_EQ(finish_job(), "reopen");
  attach_through_cluster(4);
}

TEST_F(Sessions, marks_that_wait_for_the_cluster_are_each_answered_in_turn) {
  for (const std::uint64_t id : {1, 2, 3}) connect(id, "rbd");
  for (const std::uint64_t id : {1, 2, 3}) EXPECT_FALSE(ask(id, {protocol::Step::kMark}));
  disconnect(2);
  for (int answered = 0; answered < 2; ++answered) {
    finish_job();
    EXPECT_TRUE(take_reply().value().body_as<protocol::WriteMark>());
  }
  EXPECT_TRUE(control.sessions.idle());
}

TEST_F(Sessions, a_writer_that_waits_for_a_lost_one_gets_the_claim_at_the_deadline) {
  connect(1);
  ASSERT_OK(attach(1, kWrite, 0).status);
  disconnect(1);
  connect(2);
  EXPECT_FALSE(ask(2, attach_request("other", kWrite)));
  ASSERT_EQ(due, TimePoint(exports::Claim::kKeptFor));
  settle(due);
  EXPECT_EQ(take_reply().value().body_as<protocol::Attached>().value().generation, 2U);
  EXPECT_EQ(due, TimePoint::max());
}

}  // namespace
}  // namespace farblock::simulation
