// Orders of events that few seeds come to, played to the registry by hand.
#include "target/registry.h"

#include "simulation/disk.h"
#include "support/testing.h"

namespace farblock::simulation {
namespace {

class Sessions : public ::testing::Test, private target::Registry::Effects {
 protected:
  Sessions() { registry_.add(served_, {}); }

  void connect(std::uint64_t link) {
    registry_.on_connected({0, link}, {"a peer"});
    ASSERT_OK(ask(link, {.step = protocol::Step::kQuery}).status);
  }

  void disconnect(std::uint64_t link) {
    registry_.on_disconnected({0, link}, "it broke");
    registry_.advance({});
  }

  protocol::Control attach(std::uint64_t link, std::uint32_t flags, std::uint64_t generation) {
    protocol::Control request{.step = protocol::Step::kAttach, .text = "client"};
    request.set_body(protocol::Attach{1, generation, flags, 0});
    return ask(link, request);
  }

  void fail_a_sync() {
    const auto queue = test::must(volume::Queue::create());
    volume::Request flush{.operation = volume::Operation::kFlush};
    disk_->open(process_);
    disk_->fails_next_sync = true;
    queue->start(*disk_, flush);
    world_.run(1s);
    volume::Request* finished = nullptr;
    ASSERT_EQ(queue->poll({&finished, 1}).size(), 1U);
    registry_.on_sync_failed(served_->id);
  }

  // Whether the registry saves at `now`. If so, that ends with `outcome`.
  bool saves_at(TimePoint now, const Result<>& outcome) {
    due = registry_.advance(now);
    if (!std::exchange(saving_, false)) return false;
    registry_.on_saved(served_->id, outcome);
    due = registry_.advance(now);
    return true;
  }

  std::size_t hung_up = 0;
  TimePoint due;

 private:
  protocol::Control ask(std::uint64_t link, const protocol::Control& request) {
    registry_.on_request({0, link}, request);
    saves_at({}, {});
    return std::exchange(reply_, std::nullopt).value();
  }

  void reply(target::LinkId /*link*/, protocol::Control given) override {
    reply_ = std::move(given);
  }
  void hang_up(target::LinkId /*link*/) override { ++hung_up; }
  void admit(target::LinkId /*link*/, Result<target::Admission> /*admission*/) override {}
  void close_queues(std::uint64_t /*session*/) override {}
  void save(const target::ServedVolume& /*volume*/, const target::VolumeState& /*state*/) override {
    saving_ = true;
  }
  void run(target::Registry::Job /*job*/) override { ADD_FAILURE() << "no step here blocks"; }
  void session_over() override {}
  std::uint64_t new_session_id() override { return world_.draw(); }

  World world_{1, false};
  Model model_{world_, false};
  Process process_{world_};
  const std::shared_ptr<SimDisk> disk_ = std::make_shared<SimDisk>(world_, model_);
  const std::shared_ptr<target::ServedVolume> served_ =
      test::must(target::ServedVolume::create({"disk", disk_}));
  target::Registry registry_{{1, 5s}, *this};
  std::optional<protocol::Control> reply_;
  bool saving_ = false;
};

TEST_F(Sessions, a_delayed_attach_does_not_supersede_the_writer_that_sent_it) {
  constexpr std::uint32_t kWrite = protocol::Attach::kWrite;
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

}  // namespace
}  // namespace farblock::simulation
