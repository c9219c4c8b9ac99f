// A target's two tables, whose saves, flushes and clock a test controls.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "export/session_table.h"
#include "os/error.h"
#include "support/testing.h"
#include "volume/cluster_lock.h"

namespace farblock::exports {

/// The record and the lock of a volume that several targets serve.
struct ScriptedCluster {
  volume::ClusterLock::Record record;
  const void* owner = nullptr;
  bool changed_by_outsider = false;
};

/// It serves no request.
class ScriptedVolume final : public volume::Volume, public volume::ClusterLock {
 public:
  [[nodiscard]] const volume::Info& info() const override { return facts; }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return failures; }
  volume::ClusterLock* cluster_lock() override { return cluster != nullptr ? this : nullptr; }
  void execute(volume::Request& /*request*/) override { ADD_FAILURE() << "no queue is real"; }

  void watch(Events /*events*/) override {}
  Result<> reopen() override { return {}; }
  Result<Record> read_claim() override {
    Record record = cluster->record;
    record.ours = cluster->owner == this;
    record.locked_elsewhere = cluster->owner != nullptr && !record.ours;
    return record;
  }
  Result<std::uint64_t> take_claim(const ClaimRequest& request) override {
    Record& record = cluster->record;
    if (cluster->owner != nullptr && record.holder != request.holder && !request.force) {
      return fail(Errc::kBusy, "it is being written by {}; stop that writer", record.holder);
    }
    if (request.generation != 0 && cluster->changed_by_outsider) {
      return fail(Errc::kFenced, "another client has written");
    }
    record = {record.generation + 1, true, false, request.holder, request.note};
    cluster->owner = this;
    return record.generation;
  }
  Result<> drop_claim(bool released, const std::string& note) override {
    if (cluster->owner != this) return {};
    cluster->owner = nullptr;
    cluster->record.claimed = !released;
    cluster->record.note = note;
    return {};
  }

  volume::Info facts{.size_bytes = 4096, .identity = 7};
  std::uint64_t failures = 0;
  ScriptedCluster* cluster = nullptr;
};

/// A client is a number. Each call runs the tables until they have nothing more to do.
class ScriptedTarget final : private Effects, private FrontEnd {
 public:
  ScriptedTarget() { restart(); }

  /// As after a kill.
  void restart() {
    sessions_.reset();
    tasks_.clear();
    volumes_.emplace(static_cast<Effects&>(*this), nullptr);
    sessions_.emplace(SessionTable::Options{boot, Duration::max()}, *volumes_,
                      static_cast<Effects&>(*this));
    volume->failures = 0;
    volumes_->add(std::make_shared<ExportedVolume>(
                      ExportedVolume::Setup{"disk", volume, state_folder, saved}, nullptr),
                  now_);
    FARBLOCK_ASSERT(volumes_->served().size() == 1);
    volumes_->on_grown(volume_id());
    settle();
  }

  /// Returns the new client.
  std::uint64_t attach(ControlRequest request, const Peer& peer = {"a peer"}) {
    const std::uint64_t client = ++last_client_;
    sessions_->connect({0, client}, peer, *this);
    test::must(sessions_->query({0, client}, "disk"));
    ask(client, std::move(request));
    return client;
  }
  std::uint64_t host(const std::string& name, const std::string& path = "a") {
    return attach(PathRequest{name, path});
  }
  std::uint64_t native(const std::string& name, bool force = false) {
    return attach(AttachRequest{.initiator = name, .write = true, .force = force});
  }
  void ask(std::uint64_t client, ControlRequest request) {
    replies.erase(client);
    sessions_->submit({0, client}, std::move(request));
    settle();
  }
  void cut(std::uint64_t client) {
    sessions_->disconnect({0, client}, "it broke");
    settle();
  }
  void wait(Duration time) {
    now_ += time;
    settle();
  }
  void settle() {
    for (sessions_->advance(now_); !holds_tasks && !tasks_.empty(); sessions_->advance(now_)) {
      const Completion task = std::move(tasks_.front());
      tasks_.pop_front();
      task();
    }
  }

  [[nodiscard]] PathAttached attached(std::uint64_t client) const {
    return std::get<PathAttached>(test::must(replies.at(client)));
  }
  [[nodiscard]] Role role(std::uint64_t client) const { return attached(client).role; }
  SessionTable& sessions() { return *sessions_; }

  const std::shared_ptr<ScriptedVolume> volume = std::make_shared<ScriptedVolume>();
  std::string state_folder;
  std::uint64_t boot = 1;
  VolumeState saved;
  bool holds_tasks = false;
  bool fails_saves = false;
  bool fails_flushes = false;
  std::map<std::uint64_t, Result<ControlReply>> replies;
  std::set<std::uint64_t> evicted;

 private:
  [[nodiscard]] std::uint64_t volume_id() const { return volumes_->served().front()->id; }

  void on_reply(ConnectionId client, const Result<ControlReply>& reply) override {
    replies.insert_or_assign(client.number, reply);
  }
  void on_evicted(ConnectionId client) override { evicted.insert(client.number); }
  void on_mark(ConnectionId /*client*/, const Result<block::WriteMark>& /*mark*/) override {}
  void on_grown(ConnectionId /*client*/, const VolumeView& /*volume*/) override {}

  void close_queues(std::uint64_t /*session*/) override {}
  void session_over() override {}
  std::uint64_t random_id() override { return ++last_id_; }
  void run(Job job) override {
    tasks_.emplace_back([work = std::move(job)] { work()(); });
  }
  void save(const ExportedVolume& /*volume*/, const VolumeState& state) override {
    tasks_.emplace_back([this, state] {
      if (fails_saves) return volumes_->on_saved(volume_id(), fail(Errc::kIo, "it cannot save"));
      saved = state;
      volumes_->on_saved(volume_id(), {});
    });
  }
  void flush(std::shared_ptr<ExportedVolume> /*volume*/, std::function<void(Errc)> done) override {
    tasks_.emplace_back([this, report = std::move(done)] {
      if (fails_flushes) ++volume->failures;
      report(fails_flushes ? Errc::kIo : Errc::kOk);
    });
  }

  std::optional<ExportTable> volumes_;
  std::optional<SessionTable> sessions_;
  std::deque<Completion> tasks_;
  TimePoint now_;
  std::uint64_t last_client_ = 0;
  std::uint64_t last_id_ = 0;
};

}  // namespace farblock::exports
