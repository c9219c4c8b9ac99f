// When a pool's volumes are opened and closed, and what they keep meanwhile.
#include "export/on_demand/on_demand.h"

#include "scripted_target.h"

namespace farblock::exports {
namespace {

using namespace std::chrono_literals;

struct PooledVolume final : volume::Volume {
  [[nodiscard]] const volume::Info& info() const override { return facts; }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return failures; }
  [[nodiscard]] std::optional<Damage> damage() const override { return damaged; }
  void execute(volume::Request& /*request*/) override { ADD_FAILURE() << "no queue is real"; }

  volume::Info facts;
  std::uint64_t failures = 0;
  std::optional<Damage> damaged;
};

struct ScriptedPool final : OnDemand::Source {
  void look_up(const std::string& /*name*/, std::function<void(const Result<>&)> done) override {
    tasks.emplace_back([this, done] { done(look_ups); });
  }
  void watch(const ExportedVolume& /*exported*/) override {}
  Result<std::shared_ptr<ExportedVolume>> open(const volume::PoolEntry& entry) override {
    FARBLOCK_TRY(openings);
    EXPECT_TRUE(volumes[entry.name].expired()) << entry.name << " is opened twice";
    const auto opened = std::make_shared<PooledVolume>();
    opened->facts = {.size_bytes = entry.size_bytes, .identity = entry.settings.id};
    opened->facts.shared = entry.settings.shared;
    volumes[entry.name] = opened;
    auto exported = std::make_shared<ExportedVolume>(
        ExportedVolume::Setup{entry.name, opened, "", saved[entry.settings.id]},
        std::make_shared<StateFile>(""));
    FARBLOCK_TRY(exported->update_size());
    return exported;
  }
  Result<> flush(const std::shared_ptr<ExportedVolume>& exported) override {
    if (!std::exchange(fails_next_flush, false)) return {};
    ++volumes[exported->name].lock()->failures;
    return fail(Errc::kIo, "it cannot flush");
  }

  std::deque<std::function<void()>> tasks;
  std::map<std::string, std::weak_ptr<PooledVolume>> volumes;
  std::map<std::uint64_t, VolumeState> saved;  // By identity.
  Result<> look_ups;
  Result<> openings;
  bool fails_next_flush = false;
};

class OnDemandVolumes : public ::testing::Test, private Effects, private FrontEnd {
 protected:
  OnDemandVolumes() {
    on_demand.set_source(pool);
    offer("v", {.id = 1});
  }

  void offer(const std::string& name, volume::PoolSettings settings) {
    on_demand.set_offer(name, std::make_shared<volume::PoolEntry>(volume::PoolEntry{
                                  name, 4096, std::nullopt, std::move(settings)}));
    wait(0s);
  }
  /// Returns the new client.
  std::uint64_t query(const std::string& name = "v", const std::string& key_name = "") {
    sessions.connect({0, ++last_id}, {.key_name = key_name}, *this);
    const std::uint64_t client = last_id;
    ask(client, QueryRequest{name});
    return client;
  }
  std::uint64_t attach(ControlRequest request) {
    const std::uint64_t client = query();
    ask(client, std::move(request));
    return client;
  }
  std::uint64_t writer(const std::string& name) {
    return attach(AttachRequest{.initiator = name, .write = true});
  }
  void ask(std::uint64_t client, ControlRequest request) {
    replies.erase(client);
    sessions.submit({0, client}, std::move(request));
    wait(0s);
  }
  void cut(std::uint64_t client) {
    sessions.disconnect({0, client}, "it broke");
    wait(0s);
  }
  block::WriteMark mark() {
    const std::uint64_t client = query();
    sessions.request_mark({0, client}, false);
    wait(0s);
    cut(client);
    return last_mark;
  }
  void run_one_task() {
    std::exchange(pool->tasks.front(), {})();
    pool->tasks.pop_front();
    sessions.advance(now);
  }
  void wait(Duration time) {
    sessions.advance(now += time);
    while (!holds_tasks && !pool->tasks.empty()) run_one_task();
  }

  [[nodiscard]] bool is_open(const std::string& name = "v") const {
    return !pool->volumes[name].expired();
  }
  [[nodiscard]] Errc outcome(std::uint64_t client) const {
    return replies.at(client) ? Errc::kOk : replies.at(client).error().code;
  }
  [[nodiscard]] std::uint64_t identity_for(std::uint64_t client) const {
    return std::get<VolumeView>(test::must(replies.at(client))).volume->volume->info().identity;
  }
  void count_a_write() {
    block::IoStats& stats = on_demand.state_of("v")->exported->stats(0);
    stats.begin_change();
    stats.end_change();
    stats.succeeded(block::Op::kWrite, 512);
  }
  Errc withdraw(bool force = false) {
    const Result<> begun = on_demand.begin_withdrawal("v", force, storage_wait);
    wait(0s);
    return begun ? Errc::kOk : begun.error().code;
  }

  const std::shared_ptr<ScriptedPool> pool = std::make_shared<ScriptedPool>();
  const std::shared_ptr<StorageWait> storage_wait =
      std::make_shared<StorageWait>(StorageWait{.wake = [] {}});
  ExportTable volumes{*this, nullptr};
  SessionTable sessions{{1, Duration::max()}, volumes, *this};
  OnDemand& on_demand = volumes.on_demand();
  std::map<std::uint64_t, Result<ControlReply>> replies;
  std::set<std::uint64_t> evicted;
  block::WriteMark last_mark;
  TimePoint now;
  std::uint64_t last_id = 0;
  bool holds_tasks = false;
  bool fails_saves = false;

 private:
  void on_reply(ConnectionId client, const Result<ControlReply>& reply) override {
    replies.insert_or_assign(client.number, reply);
  }
  void on_evicted(ConnectionId client) override { evicted.insert(client.number); }
  void on_mark(ConnectionId /*client*/, const Result<block::WriteMark>& mark) override {
    last_mark = test::must(mark);
  }
  void on_grown(ConnectionId /*client*/, const VolumeView& /*volume*/) override {}

  void close_queues(std::uint64_t /*session*/) override {}
  void session_over() override {}
  std::uint64_t random_id() override { return ++last_id; }
  void run(Job job) override {
    pool->tasks.emplace_back([work = std::move(job)]() mutable {
      const Completion done = std::exchange(work, {})();
      done();
    });
  }
  void save(const ExportedVolume& volume, const VolumeState& state) override {
    pool->tasks.emplace_back([this, state, id = volume.id, of = volume.volume->info().identity] {
      if (!fails_saves) pool->saved[of] = state;
      volumes.on_saved(id, fails_saves ? fail(Errc::kIo, "it cannot save") : Result<>());
    });
  }
  void flush(std::shared_ptr<ExportedVolume> /*volume*/, std::function<void(Errc)> done) override {
    pool->tasks.emplace_back([report = std::move(done)] { report(Errc::kOk); });
  }
};

TEST_F(OnDemandVolumes, a_closed_volume_has_no_timer_and_keeps_its_counts_and_marks) {
  EXPECT_FALSE(is_open());
  const auto client = writer("a");
  count_a_write();
  wait(1h);
  EXPECT_TRUE(is_open());
  cut(client);
  const block::WriteMark before = mark();
  wait(OnDemand::kCloseAfter - 1ms);
  EXPECT_TRUE(is_open());
  wait(1ms);
  EXPECT_FALSE(is_open());
  EXPECT_EQ(sessions.advance(now), TimePoint::max());
  EXPECT_TRUE(volumes.status().front().claim);

  EXPECT_EQ(block::written_between(before, mark()), block::Written::kNo);
  const auto again = attach(AttachRequest{.initiator = "a", .generation = 1, .write = true});
  EXPECT_EQ(outcome(again), Errc::kOk);
  count_a_write();
  const VolumeStatus status = volumes.status().front();
  EXPECT_EQ(status.attaches, 2U);
  EXPECT_EQ(status.io.bytes[block::index_of(block::Op::kWrite)], 1024U);
  EXPECT_EQ(block::written_between(before, mark()), block::Written::kYes);
}

TEST_F(OnDemandVolumes, a_mark_proves_nothing_once_another_target_has_had_the_volume) {
  const block::WriteMark before = mark();
  wait(OnDemand::kCloseAfter);
  ++pool->saved[1].generation;
  EXPECT_EQ(block::written_between(before, mark()), block::Written::kUnknown);
}

TEST_F(OnDemandVolumes, it_stays_open_until_a_failure_of_its_last_flush_is_saved) {
  const auto client = writer("a");
  count_a_write();
  cut(client);
  pool->fails_next_flush = fails_saves = true;
  wait(OnDemand::kCloseAfter);
  wait(1min);
  EXPECT_TRUE(is_open());
  fails_saves = false;
  wait(1s);
  EXPECT_FALSE(is_open());
  EXPECT_EQ(std::get<Attached>(test::must(replies.at(writer("a")))).epoch.failed_syncs, 1U);
}

TEST_F(OnDemandVolumes, a_hosts_claim_is_kept_after_the_start_and_not_after_each_opening) {
  pool->saved[1] = {1, 0, true, "host", History{.stateless = true}.note()};
  const auto early = writer("other");
  EXPECT_EQ(outcome(early), Errc::kBusy);
  cut(early);
  wait(Claim::kKeptForStateless);
  ASSERT_FALSE(is_open());
  EXPECT_EQ(outcome(writer("other")), Errc::kOk);
}

TEST_F(OnDemandVolumes, the_wait_for_a_lost_writer_does_not_begin_again_at_an_opening) {
  cut(writer("a"));
  wait(OnDemand::kCloseAfter);
  ASSERT_FALSE(is_open());
  EXPECT_EQ(outcome(writer("b")), Errc::kOk);
}

TEST_F(OnDemandVolumes, a_client_that_comes_during_the_closing_waits_for_the_next_opening) {
  cut(query());
  holds_tasks = true;
  wait(OnDemand::kCloseAfter);
  const auto client = query();
  std::swap(pool->tasks.front(), pool->tasks.back());  // Its look-up overtakes the closing.
  run_one_task();
  EXPECT_FALSE(replies.contains(client));
  EXPECT_FALSE(sessions.idle());
  holds_tasks = false;
  wait(0s);
  EXPECT_EQ(outcome(client), Errc::kOk);
}

TEST_F(OnDemandVolumes, openings_that_hang_are_bounded_and_their_clients_are_told) {
  std::vector<std::shared_ptr<StorageWait>> waits;
  holds_tasks = true;
  const auto client = query();
  run_one_task();
  for (std::uint64_t id = 2; id < 200; ++id) {
    offer(std::to_string(id), {.id = id});
    waits.push_back(std::make_shared<StorageWait>(*storage_wait));
    ASSERT_OK(volumes.hold(std::to_string(id), waits.back()));
  }
  wait(4s);
  EXPECT_EQ(outcome(client), Errc::kRefused);
  EXPECT_EQ(pool->tasks.size(), 64U);
  EXPECT_EQ(volumes.status().back().state, "opening");

  holds_tasks = false;
  wait(0s);
  wait(1ms);
  EXPECT_EQ(on_demand.open_volumes().size(), OnDemand::kMaxIdle);
}

TEST_F(OnDemandVolumes, a_failed_opening_is_shown_and_frees_the_descriptors_of_idle_volumes) {
  offer("idle", {.id = 2});
  cut(query("idle"));
  pool->openings = fail(Errc::kNoResources, "too many open files");
  EXPECT_EQ(outcome(query()), Errc::kRefused);
  EXPECT_EQ(volumes.status().back().cause, "too many open files");
  EXPECT_FALSE(is_open("idle"));
  pool->openings = {};
  EXPECT_EQ(outcome(query()), Errc::kOk);
  EXPECT_EQ(volumes.status().back().state, "serving");
}

TEST_F(OnDemandVolumes, no_name_is_denied_while_the_pool_cannot_be_read) {
  EXPECT_EQ(outcome(query("absent")), Errc::kNotFound);
  pool->look_ups = fail(Errc::kIo, "it is away");
  EXPECT_EQ(outcome(query("absent")), Errc::kRefused);
}

TEST_F(OnDemandVolumes, a_replacement_waits_for_the_last_session_and_no_longer) {
  const auto client = writer("a");
  offer("v", {.id = 2});
  const auto during = query();
  EXPECT_EQ(identity_for(during), 1U);
  cut(during);
  cut(client);
  EXPECT_EQ(identity_for(query()), 2U);
  EXPECT_EQ(volumes.status().front().attaches, 0U);
}

TEST_F(OnDemandVolumes, a_file_that_was_deleted_under_a_session_stays_open_until_it_is_given_up) {
  const auto client = attach(AttachRequest{.initiator = "a"});
  pool->volumes["v"].lock()->damaged = {"it is deleted", true};
  on_demand.set_offer("v", nullptr);
  cut(client);
  wait(1h);
  EXPECT_EQ(outcome(query()), Errc::kOk);
  EXPECT_EQ(withdraw(), Errc::kBusy);
  EXPECT_EQ(withdraw(true), Errc::kOk);
  EXPECT_FALSE(is_open());
}

TEST_F(OnDemandVolumes, a_withdrawal_needs_an_unused_volume_and_clients_wait_for_its_outcome) {
  const auto client = writer("a");
  EXPECT_EQ(withdraw(true), Errc::kBusy);
  cut(client);
  EXPECT_EQ(withdraw(), Errc::kBusy);
  const std::uint64_t held = test::must(volumes.hold("v", storage_wait))->id;
  EXPECT_EQ(withdraw(true), Errc::kBusy);
  volumes.end_hold(held);

  for (const bool is_deleted : {false, true}) {
    EXPECT_EQ(withdraw(true), Errc::kOk);
    EXPECT_FALSE(is_open() || storage_wait->pending);
    const auto waiting = query();
    EXPECT_FALSE(replies.contains(waiting));
    on_demand.end_withdrawal("v", is_deleted);
    wait(0s);
    EXPECT_EQ(outcome(waiting), is_deleted ? Errc::kNotFound : Errc::kOk);
  }
}

TEST_F(OnDemandVolumes, a_shared_volume_is_not_withdrawn_until_its_lost_writer_has_detached) {
  offer("v", {.id = 1, .shared = true});
  cut(writer("a"));
  EXPECT_EQ(withdraw(), Errc::kBusy);
  ask(writer("b"), DetachRequest{});
  cut(attach(AttachRequest{.initiator = "reader"}));
  wait(1h);
  EXPECT_FALSE(is_open());
  EXPECT_EQ(withdraw(), Errc::kBusy);
  cut(query());
  EXPECT_EQ(withdraw(), Errc::kBusy);
  ask(writer("a"), DetachRequest{});
  EXPECT_EQ(withdraw(), Errc::kOk);
}

TEST_F(OnDemandVolumes, a_client_of_an_outdated_volume_waits_for_its_save_with_no_timer) {
  const auto first = writer("a");
  holds_tasks = true;
  ask(first, DetachRequest{});
  offer("v", {.id = 1, .shared = true});
  ASSERT_FALSE(pool->tasks.empty());
  const auto waiting = query();
  while (pool->tasks.size() > 1) {  // All but the save.
    std::swap(pool->tasks[0], pool->tasks[1]);
    run_one_task();
  }
  EXPECT_FALSE(replies.contains(waiting));
  EXPECT_GT(sessions.advance(now), now + 1s);
  holds_tasks = false;
  wait(0s);
  EXPECT_EQ(outcome(waiting), Errc::kOk);
}

TEST_F(OnDemandVolumes, rights_come_from_the_offer_and_losing_one_ends_the_session) {
  sessions.set_acl({.has_keys = true, .has_several_names = true});
  EXPECT_EQ(outcome(query("v", "a")), Errc::kNotFound);
  EXPECT_FALSE(is_open());
  offer("v", {.id = 1, .writers = {"a"}});
  const auto client = query("", "a");
  ask(client, AttachRequest{.initiator = "a", .write = true});
  offer("v", {.id = 1, .readers = {"b"}, .writers = {"a"}});
  EXPECT_TRUE(evicted.empty());
  offer("v", {.id = 1, .readers = {"a"}});
  EXPECT_EQ(evicted, std::set{client});
}

TEST_F(OnDemandVolumes, a_configured_volume_hides_the_pools_until_it_is_removed) {
  const auto client = writer("a");
  volumes.announce("v", "");
  wait(0s);
  EXPECT_EQ(evicted, std::set{client});
  EXPECT_FALSE(is_open());
  EXPECT_EQ(outcome(query()), Errc::kRefused);
  volumes.remove("v", {});
  EXPECT_EQ(identity_for(query()), 1U);
}

}  // namespace
}  // namespace farblock::exports
