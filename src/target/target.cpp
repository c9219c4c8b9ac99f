// Putting a target together, and taking it down.
#include "target/target.h"

#include <algorithm>
#include <array>

#include "fabric/address.h"
#include "os/error.h"
#include "os/worker_count.h"
#include "target/coordinator.h"
#include "target/worker.h"

namespace farblock::target {
namespace {

constexpr Duration kStopInDestructor = std::chrono::seconds(4);

Result<> check(const Settings& settings) {
  if (settings.listen.empty()) return fail(Errc::kInvalidArgument, "a target needs a listener");
  if (settings.volumes.empty()) return fail(Errc::kInvalidArgument, "a target needs a volume");
  for (auto named = settings.volumes.begin(); named != settings.volumes.end(); ++named) {
    if (!protocol::is_volume_name(named->name)) {
      return fail(Errc::kInvalidArgument,
                  "a volume's name has 1 to {} bytes, and no slash or control character: '{}'",
                  protocol::kMaxNameBytes, printable(named->name));
    }
    for (auto earlier = settings.volumes.begin(); earlier != named; ++earlier) {
      if (earlier->name == named->name) {
        return fail(Errc::kInvalidArgument, "two volumes are named {}", named->name);
      }
    }
  }
  for (const unsigned cpu : settings.cpus) FARBLOCK_TRY(os::check_cpu(cpu));
  return {};
}

class RunningTarget final : public Target {
 public:
  explicit RunningTarget(Settings settings) : settings_(std::move(settings)) {
    if (!settings_.fabric.log) settings_.fabric.log = settings_.log;
  }

  ~RunningTarget() override {
    if (serving_) static_cast<void>(stop(kStopInDestructor));
    close_listeners();
    // A worker may still be handed a connection, for which it looks at the others.
    coordinator_.reset();
    for (const auto& worker : workers_) worker->stop();
  }

  Result<> start() {
    FARBLOCK_TRY(open_domains());
    for (const NamedVolume& named : settings_.volumes) {
      if (auto added = serve(named); !added) {
        return fail(added.error(), "cannot serve volume {}", named.name);
      }
    }
    auto coordinator = Coordinator::start(settings_, volumes_, workers_);
    FARBLOCK_TRY(coordinator);
    coordinator_ = std::move(*coordinator);
    FARBLOCK_TRY(start_workers());
    Result<> listening;
    workers_.front()->thread().call([&] { listening = listen(); });
    serving_ = listening.has_value();
    return listening;
  }

  [[nodiscard]] const std::vector<std::string>& addresses() const override { return addresses_; }
  [[nodiscard]] std::size_t worker_count() const override { return workers_.size(); }

  Result<> add_volume(NamedVolume /*volume*/) override {
    return fail(Errc::kUnsupported, "not yet");
  }
  Result<> remove_volume(const std::string& /*name*/, Duration /*timeout*/) override {
    return fail(Errc::kUnsupported, "not yet");
  }
  Result<> set_access(Access /*access*/) override { return fail(Errc::kUnsupported, "not yet"); }
  Status status() override { return {}; }

  Result<> stop(Duration timeout) override {
    if (!std::exchange(serving_, false)) return {};
    const TimePoint start = os::now();
    close_listeners();
    const std::future<void> idle = coordinator_->stop();
    for (const auto& worker : workers_) worker->thread().call([&] { worker->drain(); });
    // What was acknowledged is flushed even if a peer holds up the rest.
    const Duration patience = timeout / 4 * 3;
    const bool drained = idle.wait_until(after(start, patience)) == std::future_status::ready;
    for (const auto& worker : workers_) {
      worker->thread().call([&] { worker->close_queues(std::nullopt); });
    }
    FARBLOCK_TRY(flush_volumes(after(start, timeout)));
    if (drained) return {};
    return fail(Errc::kTimedOut,
                "a peer or a volume kept requests from finishing for {:g} s; all that was "
                "acknowledged is flushed",
                in_seconds(patience));
  }

 private:
  Result<> open_domains() {
    std::vector<std::string> schemes;
    for (const std::string& text : settings_.listen) {
      const auto address = fabric::Address::parse(text);
      FARBLOCK_TRY(address);
      schemes.push_back(address->scheme);
    }
    for (std::size_t i = 0; i < schemes.size(); ++i) {
      const auto first = std::find(schemes.begin(), schemes.end(), schemes[i]) - schemes.begin();
      if (static_cast<std::size_t>(first) != i) {
        domain_of_listener_.push_back(domain_of_listener_[first]);
        continue;
      }
      // Several listeners may need several RDMA devices.
      const bool alone = std::count(schemes.begin(), schemes.end(), schemes[i]) == 1;
      auto domain =
          fabric::Domain::open(alone ? settings_.listen[i] : schemes[i], settings_.fabric);
      if (!domain) return fail(domain.error(), "cannot listen on {}", settings_.listen[i]);
      domain_of_listener_.push_back(domains_.size());
      domains_.push_back(std::move(*domain));
    }
    return {};
  }

  Result<> serve(const NamedVolume& named) {
    ServedVolume served{named.name, named.volume};
    const volume::Info& info = named.volume->info();
    if (!info.is_ram && !info.read_only && !settings_.state_folder.empty()) {
      served.state_path = state_path(settings_.state_folder, info.identity);
      const auto state = load_state(served.state_path);
      FARBLOCK_TRY(state);
      served.first_state = *state;
    }
    for (const fabric::Domain& domain : domains_) {
      if (named.volume->memory().empty()) break;
      if (domain.scheme() == "rdma" || domain.scheme() == "ucx") named.volume->keep_pages();
      auto region = domain.register_memory(named.volume->memory());
      FARBLOCK_TRY(region);
      served.regions.push_back(std::move(*region));
    }
    volumes_.push_back(std::move(served));
    return {};
  }

  Result<> start_workers() {
    const std::vector<unsigned>& cpus = settings_.cpus;
    const std::size_t count = os::worker_count(cpus);
    for (std::size_t i = 0; i < count; ++i) {
      auto worker = Worker::start({i, cpus.empty() ? std::nullopt : std::optional(cpus[i]),
                                   settings_.staging_bytes / count, domains_, settings_,
                                   coordinator_->teller()});
      FARBLOCK_TRY(worker);
      workers_.push_back(std::move(*worker));
    }
    return {};
  }

  // This and the next run on the first worker's thread.
  Result<> listen() {
    for (std::size_t i = 0; i < settings_.listen.size(); ++i) {
      const std::size_t domain = domain_of_listener_[i];
      fabric::ListenOptions options;
      options.timeout = settings_.control_timeout;
      options.place = [this, domain]() -> fabric::Worker& { return least_busy().fabric(domain); };
      options.on_request = [this, domain](fabric::Request request) {
        const auto worker = std::find_if(workers_.begin(), workers_.end(), [&](const auto& each) {
          return &each->fabric(domain) == &request.worker();
        });
        (*worker)->on_request(std::move(request));
      };
      auto listener = workers_.front()->fabric(domain).listen(settings_.listen[i], options);
      FARBLOCK_TRY(listener);
      addresses_.push_back(listener->address());
      listeners_.push_back(std::move(*listener));
    }
    workers_.front()->wake_ports();
    return {};
  }

  // Equals take turns, because queues that connect at the same moment are not counted yet.
  Worker& least_busy() {
    Worker* chosen = workers_[++turn_ % workers_.size()].get();
    for (std::size_t i = 1; i < workers_.size(); ++i) {
      Worker* candidate = workers_[(turn_ + i) % workers_.size()].get();
      if (candidate->queue_count() < chosen->queue_count()) chosen = candidate;
    }
    return *chosen;
  }

  void close_listeners() {
    if (!listeners_.empty()) workers_.front()->thread().call([this] { listeners_.clear(); });
  }

  Result<> flush_volumes(TimePoint deadline) {
    auto queue = volume::Queue::create();
    FARBLOCK_TRY(queue);
    flush_queue_ = std::move(*queue);
    flushes_.resize(volumes_.size(), {.operation = volume::Operation::kFlush});
    for (std::size_t i = 0; i < volumes_.size(); ++i) {
      flush_queue_->start(*volumes_[i].volume, flushes_[i]);
    }
    std::array<volume::Request*, 16> finished;
    while (flush_queue_->poll(finished), flush_queue_->in_flight() != 0) {
      const Duration left = deadline - os::now();
      if (left <= Duration::zero()) return fail(Errc::kTimedOut, "a volume's last flush hangs");
      if (flush_queue_->arm()) os::wait_readable(flush_queue_->fd(), left);
    }
    Result<> result;
    for (std::size_t i = 0; i < volumes_.size(); ++i) {
      if (flushes_[i].result != Errc::kOk) result = record_failed_flush(i);
    }
    return result;
  }

  // No initiator has heard of this failure, so the next process has to tell them.
  Result<> record_failed_flush(std::size_t index) {
    const ServedVolume& served = volumes_[index];
    if (!served.state_path.empty()) {
      auto state = load_state(served.state_path);
      FARBLOCK_TRY(state);
      state->failed_syncs = served.failed_syncs();
      FARBLOCK_TRY(save_state(served.state_path, *state));
    }
    const Errc code = flushes_[index].result;
    return fail(code, "cannot flush volume {}: {}", served.name, describe(code));
  }

  Settings settings_;
  std::vector<fabric::Domain> domains_;
  std::vector<std::size_t> domain_of_listener_;
  std::vector<ServedVolume> volumes_;
  std::vector<volume::Request> flushes_;
  std::unique_ptr<volume::Queue> flush_queue_;  // Outlives a stop() that gave up on it.
  std::vector<std::unique_ptr<Worker>> workers_;
  std::unique_ptr<Coordinator> coordinator_;
  std::vector<fabric::Listener> listeners_;
  std::vector<std::string> addresses_;
  std::size_t turn_ = 0;
  bool serving_ = false;
};

}  // namespace

Result<std::unique_ptr<Target>> Target::start(Settings settings) {
  FARBLOCK_TRY(check(std::as_const(settings)));
  auto target = std::make_unique<RunningTarget>(std::move(settings));
  FARBLOCK_TRY(target->start());
  return std::unique_ptr<Target>(std::move(target));
}

}  // namespace farblock::target
