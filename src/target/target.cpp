#include "target/target.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>
#include <set>

#include "fabric/setup/address.h"
#include "os/error.h"
#include "os/thread/worker_count.h"
#include "target/control_thread.h"
#include "target/domain_regions.h"
#include "target/key_rotation.h"
#include "target/local_users.h"
#include "target/nvmf/usable_address.h"
#include "target/pool/pool_service.h"
#include "target/served_volumes.h"
#include "target/worker_router.h"

namespace farblock::target {
namespace {

constexpr Duration kStopInDestructor = std::chrono::seconds(4);
// After this time, a worker's last known counts are given.
constexpr Duration kWaitForCounts = std::chrono::milliseconds(250);

Result<> check_volume_name(const std::string& name) {
  if (protocol::is_volume_name(name)) return {};
  return fail(Errc::kInvalidArgument,
              "a volume's name has 1 to {} bytes, and no slash or control character: '{}'",
              protocol::kMaxNameBytes, printable(name));
}

Result<> check_settings(const Settings& settings) {
  if (settings.listen.empty()) return fail(Errc::kInvalidArgument, "a target needs a listener");
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const NamedVolume& named : settings.volumes) {
    FARBLOCK_TRY(check_volume_name(named.name));
    if (!seen.insert(named.name).second) {
      return fail(Errc::kInvalidArgument, "two volumes are named {}", named.name);
    }
    names.push_back(named.name);
  }
  for (const unsigned cpu : settings.cpus) FARBLOCK_TRY(os::check_cpu(cpu));
  return check(settings.access, names);
}

bool all_on_loopback(const std::vector<std::string>& addresses, const std::string& scheme) {
  return std::ranges::all_of(addresses, [&](const std::string& text) {
    const fabric::Address address = *fabric::Address::parse(text);
    return address.scheme != scheme ||
           (!address.host.empty() && os::is_loopback_only(address.host).value_or(false));
  });
}

class RunningTarget final : public Target {
 public:
  explicit RunningTarget(Settings settings)
      : settings_(std::move(settings)), limiter_(settings_.limits) {
    if (!settings_.fabric.log) settings_.fabric.log = settings_.log;
  }

  ~RunningTarget() override {
    if (serving_) static_cast<void>(stop(kStopInDestructor));
    close_listeners();
    if (settings_.pool) settings_.pool->halt();
    // A worker may still be handed a connection, for which it looks at the others.
    if (control_thread_) control_thread_->halt();
    for (const auto& worker : workers_) worker->stop();
  }

  Result<> start() {
    std::vector<std::string> nvme_addresses;
    for (const std::string& text : settings_.listen) {
      (nvmf::Address::is_meant(text) ? nvme_addresses : fabric_addresses_).push_back(text);
    }
    FARBLOCK_TRY(open_domains());
    FARBLOCK_TRY(nvme_ports_.open(nvme_addresses, keys_, settings_.fabric));
    FARBLOCK_TRY(assign(control_thread_, ControlThread::start(settings_, router_)));
    if (!nvme_ports_.empty()) {
      control_thread_->call([&](ControlPlane& control) { control.serve_nvme(settings_, router_); });
    }
    FARBLOCK_TRY(start_workers());
    volumes_.emplace(*control_thread_, settings_.state_folder,
                     DomainRegions::in(domains_, nvme_ports_.transports()), workers_.size());
    FARBLOCK_TRY(set_access(std::exchange(settings_.access, {})));
    for (NamedVolume& named : std::exchange(settings_.volumes, {})) {
      FARBLOCK_TRY(add_volume(std::move(named)));
    }
    if (settings_.pool) FARBLOCK_TRY(start_pool(*settings_.pool));
    Result<> listening;
    workers_.front()->thread().call([&] { listening = listen(); });
    serving_ = listening.has_value();
    return listening;
  }

  [[nodiscard]] const std::vector<std::string>& addresses() const override { return addresses_; }
  [[nodiscard]] std::size_t worker_count() const override { return workers_.size(); }

  std::string nqn_of(const std::string& volume) override {
    std::string nqn;
    control_thread_->call([&](ControlPlane& control) {
      if (control.nvme) nqn = control.nvme->nqn_of(volume);
    });
    return nqn;
  }

  Result<> add_volume(NamedVolume named) override {
    FARBLOCK_TRY(check_volume_name(named.name));
    return volumes_->add(std::move(named));
  }

  Result<> remove_volume(const std::string& name, Duration timeout) override {
    return volumes_->remove(name, timeout);
  }

  void set_limits(const std::string& name, block::Limits limits) override {
    volumes_->set_limits(name, limits);
  }

  Result<> set_access(AccessConfig access) override {
    FARBLOCK_TRY(check(access));
    const std::lock_guard lock(changing_);
    if (keyed_ && access.keys.empty()) {
      return fail(Errc::kInvalidArgument,
                  "a running target cannot give up its last key; keep one, or restart it");
    }
    keyed_ = !access.keys.empty();
    limiter_.limit_each_key(access.has_several_names());
    if (std::exchange(insecure_, access.insecure) != access.insecure) {
      for (const auto& worker : workers_) {
        worker->thread().call([&] { worker->server().admit_other_users(insecure_); });
      }
    }
    // The control plane goes first: it checks each connection's key, and must know a new one.
    control_thread_->call([&](ControlPlane& control) {
      control.rotating_keys = access.rotating_keys;
      control.handler.set_keys(access.keys);
      control.sessions.set_acl(access.acl());
      if (control.nvme) control.nvme->set_access(access);
    });
    if (settings_.pool) settings_.pool->set_access(access);
    return keyed_ ? keys_.replace(access.keys) : Result<>();
  }

  Status status() override {
    std::vector<std::future<void>> refreshed;
    refreshed.reserve(workers_.size());
    for (const auto& worker : workers_) refreshed.push_back(worker->refresh_status());
    const TimePoint deadline = os::now() + kWaitForCounts;
    control_thread_->measure_space();
    Status status;
    control_thread_->call([&](ControlPlane& control) {
      status.volumes = control.volumes.status();
      add_key_users(control, status);
    });
    limiter_.add_to(status);
    if (settings_.pool) settings_.pool->add_to(status);
    for (const std::future<void>& each : refreshed) each.wait_until(deadline);
    for (const auto& worker : workers_) status.workers.push_back(worker->status());
    return status;
  }

  Result<> stop(Duration timeout) override {
    const std::lock_guard lock(changing_);
    if (!std::exchange(serving_, false)) return {};
    const TimePoint start = os::now();
    close_listeners();
    // Its commands are cancelled first, so that their clients still get the answer.
    if (settings_.pool) static_cast<void>(settings_.pool->stop(after(start, timeout / 8)));
    const std::future<void> idle = control_thread_->stop();
    for (const auto& worker : workers_) {
      worker->thread().call([&] {
        worker->server().drain();
        worker->nvme_server().drain();
      });
    }
    // What was acknowledged is flushed even if a peer holds up the rest.
    const Duration drain_timeout = timeout / 4 * 3;
    const bool drained = idle.wait_until(after(start, drain_timeout)) == std::future_status::ready;
    const bool requests_ended = drained || !has_sessions();
    for (const auto& worker : workers_) {
      worker->thread().call([&] {
        worker->server().close_all_queues();
        worker->nvme_server().close_all();
        worker->log_totals(LogLevel::kInfo);
      });
    }
    FARBLOCK_TRY(volumes_->flush_all(after(start, timeout)));
    if (settings_.pool) FARBLOCK_TRY(settings_.pool->stop(after(start, timeout)));
    // The flush for NVMe hosts, which follows their sessions, gets as long as that one.
    if (requests_ended && idle.wait_until(after(start, timeout)) == std::future_status::ready) {
      return {};
    }
    return fail(Errc::kTimedOut,
                "a peer or a volume kept requests from finishing for {:g} s; all that was "
                "acknowledged is flushed",
                in_seconds(drain_timeout));
  }

 private:
  bool has_sessions() {
    bool found = false;
    control_thread_->call([&](ControlPlane& control) { found = control.sessions.has_sessions(); });
    return found;
  }

  Result<> start_pool(PoolService& pool) {
    control_thread_->call([&](ControlPlane& control) {
      control.handler.serve_pool(pool, control_thread_->event_poster());
    });
    return pool.start(*control_thread_,
                      {.state_folder = settings_.state_folder,
                       .register_memory = DomainRegions::in(domains_, nvme_ports_.transports()),
                       .workers = workers_.size(),
                       .log = settings_.log});
  }

  Result<> open_domains() {
    std::vector<std::string> schemes;
    for (const std::string& text : fabric_addresses_) {
      const auto address = fabric::Address::parse(text);
      FARBLOCK_TRY(address);
      schemes.push_back(address->scheme);
    }
    std::map<std::string, std::size_t> domain_of_scheme;
    for (std::size_t i = 0; i < schemes.size(); ++i) {
      const auto [known, is_new] = domain_of_scheme.try_emplace(schemes[i], domains_.size());
      domain_of_listener_.push_back(known->second);
      if (!is_new) continue;
      // Several listeners may need several devices, and UCX opens ports on each that it is given.
      const bool narrow = std::count(schemes.begin(), schemes.end(), schemes[i]) == 1 ||
                          all_on_loopback(fabric_addresses_, schemes[i]);
      fabric::DomainOptions options = settings_.fabric;
      options.relaxed_ordering = true;  // Data is used only after its read has completed.
      auto domain = fabric::Domain::open(narrow ? fabric_addresses_[i] : schemes[i], options);
      if (!domain) return fail(domain.error(), "cannot listen on {}", fabric_addresses_[i]);
      if (domain->exposes_memory() && !settings_.access.insecure) {
        return fail(Errc::kInvalidArgument,
                    "cannot listen on {}: UCX would open TCP ports, which needs --insecure",
                    fabric_addresses_[i]);
      }
      domains_.push_back(*domain);
    }
    return {};
  }

  Result<> start_workers() {
    const std::vector<unsigned>& cpus = settings_.cpus;
    const std::size_t count = os::worker_count(cpus);
    for (std::size_t i = 0; i < count; ++i) {
      auto worker = Worker::start(
          {i,
           {cpus.empty() ? std::nullopt : std::optional(cpus[i]), settings_.busy_poll},
           settings_.staging_bytes / count,
           domains_,
           settings_,
           limiter_,
           control_thread_->event_poster(),
           nvme_ports_.transports(),
           &control_thread_->stall_timer()});
      FARBLOCK_TRY(worker);
      workers_.push_back(std::move(*worker));
    }
    return {};
  }

  // This and the next three run on the first worker's thread.
  Result<> listen() {
    for (const std::string& address : settings_.listen) {
      FARBLOCK_TRY(nvmf::Address::is_meant(address) ? listen_for_nvme()
                                                    : listen_on_fabric(address));
    }
    for (native::PollGroup& group : workers_.front()->server().poll_groups()) group.wake();
    return {};
  }

  Result<> listen_for_nvme() {
    const auto port = nvme_ports_.listen_on_next(
        workers_.front()->thread().loop(),
        [this]() -> nvmf::Server& { return least_busy().nvme_server(); });
    FARBLOCK_TRY(port);
    addresses_.push_back(usable_address(*port).to_string());
    control_thread_->call([&](ControlPlane& control) {
      control.nvme->add_port(*port);
      control.handler.add_nvme_listener(
          {addresses_.back(), port->address.is_wildcard()},
          [&control](const std::string& volume) { return control.nvme->nqn_of(volume); });
    });
    return {};
  }

  Result<> listen_on_fabric(const std::string& address) {
    const std::size_t domain = domain_of_listener_[listeners_.size()];
    fabric::ListenOptions options;
    options.timeout = settings_.control_timeout;
    options.keys = keys_;
    options.socket_mode = settings_.sockets.mode;
    options.socket_group = settings_.sockets.group;
    options.on_turned_away = [this](Errc cause) { limiter_.count_refusal(cause); };
    options.place = [this, domain]() -> fabric::Worker& {
      return least_busy().server().fabric(domain);
    };
    // Set below, before this thread can accept a connection.
    const auto port = std::make_shared<std::optional<os::IpAddress>>();
    options.on_request = [this, domain, port](fabric::Request request) {
      const auto worker = std::find_if(workers_.begin(), workers_.end(), [&](const auto& each) {
        return &each->server().fabric(domain) == &request.worker();
      });
      (*worker)->server().on_request(std::move(request), *port);
    };
    auto listener = workers_.front()->server().fabric(domain).listen(address, options);
    FARBLOCK_TRY(listener);
    *port = loopback_port(listener->address());
    addresses_.push_back(listener->address());
    listeners_.push_back(std::move(*listener));
    return {};
  }

  // Equally busy workers take turns, because queues that are still connecting are not counted.
  Worker& least_busy() {
    Worker* chosen = workers_[++turn_ % workers_.size()].get();
    for (std::size_t i = 1; i < workers_.size(); ++i) {
      Worker* candidate = workers_[(turn_ + i) % workers_.size()].get();
      if (candidate->queue_count() < chosen->queue_count()) chosen = candidate;
    }
    return *chosen;
  }

  void close_listeners() {
    if (workers_.empty()) return;
    workers_.front()->thread().call([this] {
      listeners_.clear();
      nvme_ports_.close();
    });
  }

  Settings settings_;
  ConnectionLimiter limiter_;
  KeyRing keys_;
  std::vector<std::string> fabric_addresses_;
  nvmf::Ports nvme_ports_;
  std::vector<fabric::Domain> domains_;
  std::vector<std::size_t> domain_of_listener_;
  std::mutex changing_;
  bool keyed_ = false;
  bool insecure_ = false;
  std::optional<ServedVolumes> volumes_;
  std::unique_ptr<ControlThread> control_thread_;  // Keeps removed volumes that are in use.
  std::vector<std::unique_ptr<Worker>> workers_;
  WorkerRouter router_{workers_, limiter_};
  std::vector<fabric::Listener> listeners_;
  std::vector<std::string> addresses_;
  std::size_t turn_ = 0;
  bool serving_ = false;
};

}  // namespace

Result<std::unique_ptr<Target>> Target::start(Settings settings) {
  FARBLOCK_TRY(check_settings(settings));
  auto target = std::make_unique<RunningTarget>(std::move(settings));
  FARBLOCK_TRY(target->start());
  return std::unique_ptr<Target>(std::move(target));
}

}  // namespace farblock::target
