// The real control plane and workers, on simulated threads.
#include "simulation/server.h"

#include <algorithm>

#include "export/on_demand/on_demand.h"
#include "protocol/native/io.h"
#include "simulation/nvme_link.h"
#include "target/control_plane.h"
#include "target/worker.h"

namespace farblock::simulation {
namespace {

using exports::ConnectionId;
using target::ControlPlane;

constexpr std::chrono::milliseconds kSilenceTimeout = 2s;
constexpr std::size_t kMaxWorkers = 2;
constexpr Duration kSaveTakes = 500us;
constexpr Duration kStopTimeout = 300ms;

}  // namespace

// Takes the place of Target and ControlThread, which own the threads and the state file.
class Server::Daemon final : private ControlPlane::Effects, private target::nvmf::Control::Effects {
 public:
  Daemon(Server& server, Process& process)
      : server_(server),
        world_(server.world_),
        process_(process),
        settings_{.control_timeout = kControlTimeout,
                  .silence_timeout = kSilenceTimeout,
                  .log = world_.log_of("target")},
        domain_(server.network_.open_domain(process)),
        limiter_(settings_.limits),
        control_(settings_, server.boot_, *this) {
    control_.serve_nvme(settings_, *this);
    for (std::uint16_t id = 1; id <= kNvmePorts; ++id) control_.nvme->add_port(nvme_port(id));
    if (server.in_pool_) {
      offer_disk();
    } else {
      control_.volumes.add(open_disk(), world_.now());
    }
    process.add_thread([this] { return run_control_plane(); });
    for (std::size_t count = 1 + world_.below(kMaxWorkers); count > 0; --count) add_worker();
    listen();
  }

  // With its links and its disk cut off, a worker only gives back what it has borrowed.
  ~Daemon() {
    listener_.reset();
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      while (turn(i)) continue;
    }
    if (channel_) channel_->poll();
  }

  void stop() {
    on_worker(0, [this](target::Worker& /*worker*/) { listener_.reset(); });
    post_event([](ControlPlane& control) { control.sessions.stop(); });
    on_workers([](target::Worker& worker) {
      worker.server().drain();
      worker.nvme_server().drain();
    });
  }

  bool accept_nvme(const std::shared_ptr<NvmeWire>& wire) {
    if (!listener_) return false;
    const std::size_t index = world_.below(workers_.size());
    on_worker(index, [this, index, wire](target::Worker& worker) {
      target::nvmf::Server& nvme = worker.nvme_server();
      nvme.add(std::make_unique<NvmeLink>(nvme, server_.network_, wire, links_[index]));
    });
    return true;
  }

  void notice_growth() {
    post_event([id = volume_id_](ControlPlane& control) { control.volumes.on_grown(id); });
  }

  [[nodiscard]] bool empty() const {
    return control_.sessions.idle() && std::ranges::all_of(links_, &NvmeLinks::empty) &&
           std::all_of(workers_.begin(), workers_.end(), [](const auto& each) {
             return each->server().queue_count() == 0 && is_unused(each->staging());
           });
  }

 private:
  class Pool final : public exports::OnDemand::Source {
   public:
    explicit Pool(Daemon& daemon) : daemon_(daemon) {}

    void look_up(const std::string& /*name*/, std::function<void(const Result<>&)> done) override {
      daemon_.run([done]() -> Completion { return [done] { done({}); }; });
    }
    void watch(const exports::ExportedVolume& /*exported*/) override { daemon_.notice_growth(); }
    Result<std::shared_ptr<exports::ExportedVolume>> open(
        const volume::PoolEntry& /*entry*/) override {
      daemon_.world_.trace("the target opens the volume");
      if (daemon_.volume_id_ != 0) ++daemon_.server_.model_.counts.reopenings;
      return daemon_.open_disk();
    }
    Result<> flush(const std::shared_ptr<exports::ExportedVolume>& /*exported*/) override {
      if (daemon_.server_.disk.sync() == Errc::kOk) return {};
      return fail(Errc::kIo, "the volume cannot be flushed");
    }

   private:
    Daemon& daemon_;
  };

  std::shared_ptr<exports::ExportedVolume> open_disk() {
    server_.disk.open(process_);
    // As StateFile::note_failed_syncs().
    server_.disk.watch_syncs([&file = server_.state_file_,
                              before = server_.state_file_.failed_syncs](std::uint64_t failed) {
      file.failed_syncs = before + failed;
    });
    // The state file only shows that there is one. save() stands in for it.
    auto exported = std::make_shared<exports::ExportedVolume>(
        exports::ExportedVolume::Setup{.name = "disk",
                                       .volume = {std::shared_ptr<void>(), &server_.disk},
                                       .first_state = server_.state_file_,
                                       .workers = kMaxWorkers},
        std::make_shared<exports::StateFile>(""));
    FARBLOCK_ASSERT(exported->update_size().has_value());
    volume_id_ = exported->id;
    return exported;
  }

  // It is closed so soon that the closing meets the clients that come back.
  void offer_disk() {
    const volume::Info& info = server_.disk.info();
    exports::OnDemand& pool = control_.volumes.on_demand();
    pool.set_source(std::make_shared<Pool>(*this), world_.up_to(4 * kSaveTakes));
    pool.set_offer("disk", std::make_shared<volume::PoolEntry>(volume::PoolEntry{
                               .name = "disk",
                               .size_bytes = info.size_bytes,
                               .settings = {.id = info.identity,
                                            .block_size_bytes = info.block_size_bytes,
                                            .shared = info.shared}}));
    due_ = control_.advance(world_.now());
  }

  static bool is_unused(exports::BuddyAllocator& staging) {
    std::array<exports::BuddyAllocator::Account, exports::BuddyAllocator::kQuotas> accounts{};
    std::vector<exports::BuddyAllocator::Block> blocks;
    for (auto& account : accounts) {
      if (const auto block = staging.allocate(protocol::kMaxRequestBytes, account)) {
        blocks.push_back(*block);
      }
    }
    for (std::size_t i = 0; i < blocks.size(); ++i) staging.free(blocks[i], accounts[i]);
    return blocks.size() == accounts.size();
  }

  void add_worker() {
    os::Loop& loop = *loops_.emplace_back(os::Loop::create().value());
    const target::Worker::Setup setup{
        workers_.size(), {}, 0, {domain_}, settings_, limiter_, [this](auto event) {
          post_event(std::move(event));
        }};
    workers_.push_back(target::Worker::create(setup, loop).value());
    process_.add_thread([this, index = setup.index] { return turn(index); });
  }

  bool turn(std::size_t worker) {
    bool worked = false;
    for (const auto& [number, link] : links_[worker]) worked |= link->poll();
    return workers_[worker]->turn() || worked;
  }

  void listen() {
    fabric::ListenOptions options;
    options.timeout = kControlTimeout;
    options.place = [this]() -> fabric::Worker& {
      return workers_[world_.below(workers_.size())]->server().fabric(0);
    };
    options.on_request = [this](fabric::Request request) {
      const auto worker = std::find_if(workers_.begin(), workers_.end(), [&](const auto& each) {
        return &each->server().fabric(0) == &request.worker();
      });
      (*worker)->server().on_request(std::move(request));
    };
    listener_ = workers_.front()->server().fabric(0).listen(kTargetAddress, options).value();
  }

  void post_event(std::function<void(ControlPlane&)> event) {
    events_.push_back(std::move(event));
    process_.stir();
  }

  bool run_control_plane() {
    if (channel_) channel_->poll();
    for (const auto& event : std::exchange(events_, {})) {
      event(control_);
      due_ = control_.advance(world_.now());
    }
    if (world_.now() >= due_) due_ = control_.advance(world_.now());
    return false;
  }

  template <typename Action>
  void on_worker(std::size_t index, Action action) {
    loops_[index]->post([&worker = *workers_[index], action] { action(worker); });
    process_.stir();
  }
  template <typename Action>
  void on_workers(Action action) {
    for (std::size_t i = 0; i < workers_.size(); ++i) on_worker(i, action);
  }

  void reply(ConnectionId id, protocol::Control reply) override {
    if (reply.step == protocol::Step::kAttach && reply.status == Errc::kOk) {
      const auto attached = reply.body_as<protocol::Attached>().value();
      if (attached.generation != 0) server_.model_.claim_granted(attached.session);
    }
    on_worker(id.worker, [id, reply](target::Worker& worker) { worker.server().reply(id, reply); });
  }
  void hang_up(ConnectionId id) override {
    on_worker(id.worker, [id](target::Worker& worker) { worker.server().hang_up(id); });
  }
  void admit(ConnectionId id, Result<exports::QueueGrant> grant) override {
    on_worker(id.worker, [id, grant](target::Worker& worker) { worker.server().admit(id, grant); });
  }
  void close_queues(std::uint64_t session) override {
    on_workers([session](target::Worker& worker) {
      worker.server().close_queues(session);
      worker.nvme_server().close_queues(session);
    });
  }
  void session_over() override {}
  void count_refusal(Errc /*cause*/) override {}

  template <typename Method, typename... Args>
  void on_nvme_server(Method method, ConnectionId id, const Args&... args) {
    on_worker(id.worker, [method, id, args...](target::Worker& worker) {
      (worker.nvme_server().*method)(id, args...);
    });
  }
  void complete(ConnectionId id, const nvme::Command& command, nvme::Reply reply) override {
    on_nvme_server(&target::nvmf::Server::complete, id, command, reply);
  }
  void count_under_key(ConnectionId /*id*/, const std::string& /*key_name*/) override {}
  void close(ConnectionId id) override { on_nvme_server(&target::nvmf::Server::close, id); }
  void start_io(ConnectionId id, target::nvmf::IoGrant grant) override {
    if (NvmeLink* link = find_link(id)) link->session = grant.queue.session;
    note_access(id, grant.access);
    on_nvme_server(&target::nvmf::Server::start_io, id, grant);
  }
  void set_write_access(ConnectionId id, target::nvmf::WriteAccess access) override {
    note_access(id, access);
    on_nvme_server(&target::nvmf::Server::set_write_access, id, access);
  }
  NvmeLink* find_link(ConnectionId id) {
    const auto found = links_[id.worker].find(id.number);
    return found == links_[id.worker].end() ? nullptr : found->second;
  }
  void note_access(ConnectionId id, target::nvmf::WriteAccess access) {
    const NvmeLink* const link = find_link(id);
    if (link == nullptr || access != target::nvmf::WriteAccess::kGranted) return;
    server_.model_.attached(link->application(), link->session);
    server_.model_.claim_granted(link->session);
  }

  void flush(std::shared_ptr<exports::ExportedVolume> /*volume*/,
             std::function<void(Errc)> done) override {
    if (!channel_) channel_ = volume::IoChannel::create().value();
    flush_.operation = block::Op::kFlush;
    flush_.report = [this, report = std::move(done)](Errc result) {
      post_event([report, result](ControlPlane& /*control*/) { report(result); });
    };
    flush_.on_complete = [](volume::Request& ended) {
      static_cast<Flush&>(ended).report(ended.result);
    };
    channel_->start(server_.disk, flush_);
  }

  std::uint64_t random_id() override { return world_.draw() | 1; }

  void save(const exports::ExportedVolume& volume, const exports::VolumeState& state) override {
    world_.in(world_.latency(kSaveTakes), [this, &process = process_, id = volume.id, state] {
      if (!process.alive()) return;
      Result<> outcome = fail(Errc::kIo, "the state file cannot be written");
      if (std::exchange(server_.fails_next_save, false)) {
        ++server_.model_.counts.failed_saves;
      } else {
        const std::uint64_t noted = server_.state_file_.failed_syncs;
        server_.state_file_ = state;
        server_.state_file_.failed_syncs = std::max(noted, state.failed_syncs);
        outcome = {};
      }
      post_event([id, outcome](ControlPlane& control) { control.volumes.on_saved(id, outcome); });
    });
  }

  void run(Job job) override {
    world_.in(world_.latency(kSaveTakes), [this, &process = process_, job] {
      if (process.alive()) post_event([done = job()](ControlPlane& /*control*/) { done(); });
    });
  }

  struct Flush : volume::Request {
    std::function<void(Errc)> report;
  };

  Server& server_;
  World& world_;
  Process& process_;
  const target::Settings settings_;
  const fabric::Domain domain_;
  target::ConnectionLimiter limiter_;
  std::uint64_t volume_id_ = 0;  // Of the last opening.
  ControlPlane control_;
  TimePoint due_ = TimePoint::max();
  std::vector<std::function<void(ControlPlane&)>> events_;
  Flush flush_;
  std::unique_ptr<volume::IoChannel> channel_;  // For `flush_`.
  std::array<NvmeLinks, kMaxWorkers> links_;
  std::vector<std::unique_ptr<os::Loop>> loops_;
  std::vector<std::unique_ptr<target::Worker>> workers_;
  std::optional<fabric::Listener> listener_;
};

Server::Server(Network& network, Model& model, bool in_pool)
    : disk(network.world, model),
      world_(network.world),
      network_(network),
      model_(model),
      in_pool_(in_pool) {
  start();
}

Server::~Server() {
  if (daemon_) end(true);
}

void Server::start() {
  world_.trace("the target starts");
  if (!processes_.empty() && state_file_.note.empty()) ++model_.counts.lost_records;
  Process& process = processes_.emplace_back(world_);
  disk.open(process);
  daemon_ = std::make_unique<Daemon>(*this, process);
}

void Server::end(bool tells_peers, std::optional<Duration> outage) {
  world_.trace("the target ends");
  processes_.back().kill();
  network_.sever(processes_.back(), tells_peers);
  disk.close();
  daemon_.reset();
  const TimePoint back_at = outage ? world_.outage_of(*outage) : world_.outage();
  if (!tells_peers) network_.host_down_until = back_at;
  world_.at(back_at, [this] { start(); });
}

void Server::pause() {
  if (daemon_) processes_.back().pause();
}

void Server::kill() {
  if (daemon_) end(true);
}

void Server::stop() {
  if (!daemon_) return;
  daemon_->stop();
  world_.in(world_.up_to(kStopTimeout), [this, &process = processes_.back()] {
    if (process.alive()) end(true);
  });
}

void Server::cut_power() {
  if (daemon_) end(false);
  disk.lose_power();
  ++boot_;
  ++model_.counts.power_cuts;
}

void Server::long_outage() {
  if (!daemon_) return;
  end(true, 32s);
  disk.stall_until(world_.outage_of(34s));
}

void Server::lose_state() {
  kill();
  state_file_ = {};
  ++model_.counts.lost_states;
}

void Server::restore_volume() {
  kill();
  state_file_ = {};
  disk.restore();
}

void Server::grow() {
  disk.grown_bytes += kBlockBytes;
  if (daemon_) daemon_->notice_growth();
}

Process* Server::accept_nvme(const std::shared_ptr<NvmeWire>& wire) {
  return daemon_ && daemon_->accept_nvme(wire) ? &processes_.back() : nullptr;
}

bool Server::empty() const { return daemon_ && daemon_->empty(); }

}  // namespace farblock::simulation
