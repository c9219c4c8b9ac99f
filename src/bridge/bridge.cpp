#include "bridge/bridge.h"

#include <sched.h>

#include <algorithm>
#include <mutex>
#include <span>

#include "bridge/names.h"
#include "bridge/vhost/disk_server.h"
#include "fabric/core/worker_report.h"
#include "os/error.h"
#include "os/memory/mapping.h"
#include "os/process/exit_deadline.h"
#include "os/text/lists.h"
#include "os/thread/worker_count.h"

namespace farblock::bridge {
namespace {

using vhost::DiskServer;

Result<DiskConfig> config_for(const DiskSettings& disk, const Settings& settings,
                              std::size_t workers, local::Host* host) {
  if (disk.volume.empty()) {
    FARBLOCK_TRY(initiator::parse_paths(disk.addresses));
  } else if (host == nullptr || disk.addresses.size() != 1) {
    return fail(Errc::kInvalidArgument, "a local disk needs the bridge's host, and one address");
  }
  auto event_fd = os::EventFd::create();
  FARBLOCK_TRY(event_fd);
  const auto log_with_socket = [sink = settings.log, socket = disk.socket](LogLevel level,
                                                                           std::string_view line) {
    log(sink, level, "{}: {}", socket, line);
  };
  const std::string name = initiator_name(disk.socket);
  return DiskConfig{
      .socket = disk.socket,
      .first_address = disk.addresses.front(),
      .options = {.name = name,
                  .control_timeout = settings.control_timeout,
                  .fabric = settings.fabric,
                  .log = log_with_socket},
      .stop_timeout = settings.stop_timeout,
      .tracker = std::make_unique<DiskStatusTracker>(disk, name, workers, std::move(*event_fd),
                                                     disk.volume.empty() ? nullptr : host)};
}

using Disks = std::vector<std::unique_ptr<DiskServer>>;

// A disk's last flush needs a new connection, and a target takes only so many of those at once.
constexpr std::size_t kStoppingAtOnce = 32;
// A disk that takes longer than this no longer counts against that limit.
constexpr Duration kStopTurn = std::chrono::milliseconds(500);
constexpr Duration kStopPollInterval = std::chrono::milliseconds(10);

// Gives up when no disk has begun or ended its stop for `limit`.
Result<> stop_disks(std::span<const std::unique_ptr<DiskServer>> disks, Duration limit) {
  struct Stopping {
    const DiskServer* disk;
    TimePoint since;
  };
  std::vector<Stopping> stopping;
  Result<> outcome;
  TimePoint deadline;
  const auto note_progress = [&] {
    deadline = after(os::now(), limit);
    os::renew_exit_deadline();
  };
  const auto has_ended = [&](const Stopping& each) {
    const auto stopped = each.disk->await_stop({});
    if (stopped && !*stopped && outcome)
      outcome = fail(stopped->error(), "{}", each.disk->socket());
    return stopped.has_value();
  };
  while (!disks.empty() || (!stopping.empty() && os::now() < deadline)) {
    const TimePoint now = os::now();
    std::size_t busy = std::ranges::count_if(
        stopping, [now](const Stopping& each) { return now - each.since < kStopTurn; });
    for (; busy < kStoppingAtOnce && !disks.empty(); ++busy, disks = disks.subspan(1)) {
      disks.front()->begin_stop();
      stopping.push_back({disks.front().get(), now});
      note_progress();
    }
    static_cast<void>(stopping.front().disk->await_stop(now + kStopPollInterval));
    if (std::erase_if(stopping, has_ended) != 0) note_progress();
  }
  if (stopping.empty()) return outcome;
  const auto late = texts_of(stopping, [](const Stopping& each) { return each.disk->socket(); });
  return fail(Errc::kTimedOut,
              "{} did not drain and flush within {:g} s; check the target or the storage",
              join(late, ", "), in_seconds(limit));
}

class RunningBridge final : public Bridge {
 public:
  explicit RunningBridge(Settings settings) : settings_(std::move(settings)) {}
  ~RunningBridge() override {
    for (const auto& disk : disks_) disk->begin_stop();
    disks_.clear();
    leaving_.clear();
    if (host_) host_->halt();
  }

  Result<> start_workers(const std::vector<unsigned>& cpus) {
    const std::size_t count = os::worker_count(cpus);
    for (std::size_t number = 0; number < count; ++number) {
      const auto cpu = cpus.empty() ? std::nullopt : std::optional(cpus[number]);
      if (cpu) FARBLOCK_TRY(os::check_cpu(*cpu));
      auto signaller = os::Signaller::create();
      FARBLOCK_TRY(signaller);
      auto thread =
          os::LoopThread::start(fmt::format("fb-worker-{}", number), {cpu, settings_.busy_poll});
      FARBLOCK_TRY(thread);
      workers_.push_back({number, std::move(*signaller), std::move(*thread)});
    }
    return {};
  }

  Result<local::Host*> start_host(const std::string& state_folder) override {
    if (host_) return host_.get();
    local::Host::Settings settings{.state_folder = state_folder,
                                   .control_timeout = settings_.control_timeout,
                                   .log = settings_.log};
    for (const Worker& worker : workers_) settings.workers.push_back(worker.thread.get());
    FARBLOCK_TRY(assign(host_, local::Host::start(settings)));
    return host_.get();
  }

  Result<> add_disk(const DiskSettings& disk) override {
    drop_stopped();
    auto config = config_for(disk, settings_, workers_.size(), host_.get());
    FARBLOCK_TRY(config);
    // Disks that use one queue each do not all get the first worker.
    std::vector<Worker*> in_turn(workers_.size());
    for (std::size_t i = 0; i < in_turn.size(); ++i) {
      in_turn[i] = &workers_[(added_ + i) % workers_.size()];
    }
    auto server = DiskServer::start(std::move(*config), disk.access, std::move(in_turn));
    FARBLOCK_TRY(server);
    ++added_;
    const std::lock_guard lock(mutex_);
    disks_.push_back(std::move(*server));
    return {};
  }

  Result<> change_disk(const DiskSettings& disk) override {
    const auto found = find(disk.socket);
    FARBLOCK_TRY(found);
    return (**found)->tracker().change(disk);
  }

  Result<> remove_disk(const std::string& socket, Duration limit) override {
    const auto found = find(socket);
    FARBLOCK_TRY(found);
    {
      const std::lock_guard lock(mutex_);
      leaving_.push_back(std::move(**found));
      disks_.erase(*found);
    }
    auto stopped = stop_disks(std::span(leaving_).last(1), limit);
    drop_stopped();
    return stopped;
  }

  [[nodiscard]] Status status() const override {
    Status status;
    for (const Worker& worker : workers_) status.workers.push_back(worker.poll_counts());
    const std::lock_guard lock(mutex_);
    for (const auto& disk : disks_) status.disks.push_back(disk->tracker().status());
    return status;
  }

  Result<> stop(Duration limit) override {
    if (!host_) return stop_all_disks(limit);
    // What was acknowledged is flushed even if one disk holds up its own stop.
    const TimePoint deadline = after(os::now(), limit);
    const Result<> stopped = stop_all_disks(limit / 4 * 3);
    const Result<> flushed = host_->stop(std::max(deadline - os::now(), limit / 4));
    return stopped ? flushed : stopped;
  }

 private:
  Result<> stop_all_disks(Duration limit) {
    const TimePoint deadline = after(os::now(), limit);
    const Result<> stopped = stop_disks(disks_, limit);
    log_totals();
    FARBLOCK_TRY(stopped);
    drop_stopped();
    return stop_disks(leaving_, std::max(deadline - os::now(), Duration::zero()));
  }

  Result<Disks::iterator> find(const std::string& socket) {
    const auto found = std::ranges::find(disks_, socket, &DiskServer::socket);
    if (found != disks_.end()) return found;
    return fail(Errc::kNotFound, "no disk is served at {}", socket);
  }

  void log_totals() const {
    for (const Worker& worker : workers_) {
      worker.thread->call([&] {
        fabric::log_report(settings_.log,
                           {worker.number, sched_getcpu(), worker.operations,
                            worker.thread->loop().counts(), worker.counters},
                           LogLevel::kInfo);
      });
    }
  }

  void drop_stopped() {
    std::erase_if(leaving_, [](const auto& disk) { return disk->await_stop({}).has_value(); });
  }

  const Settings settings_;
  std::unique_ptr<local::Host> host_;  // The workers poll parts of it until they end.
  std::vector<Worker> workers_;
  std::size_t added_ = 0;
  mutable std::mutex mutex_;  // For changes to disks_, and for status().
  Disks disks_;
  Disks leaving_;  // Removed, and not yet stopped.
};

}  // namespace

Result<std::unique_ptr<Bridge>> Bridge::start(const Settings& settings) {
  FARBLOCK_TRY(os::install_bus_guard());
  auto bridge = std::make_unique<RunningBridge>(settings);
  FARBLOCK_TRY(bridge->start_workers(settings.cpus));
  for (const DiskSettings& disk : settings.disks) FARBLOCK_TRY(bridge->add_disk(disk));
  return bridge;
}

}  // namespace farblock::bridge
