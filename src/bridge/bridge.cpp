// Starts and stops a bridge's workers and disks.
#include "bridge/bridge.h"

#include <algorithm>

#include "bridge/disk_server.h"
#include "bridge/names.h"
#include "os/error.h"
#include "os/mapping.h"
#include "os/text.h"
#include "os/worker_count.h"

namespace farblock::bridge {
namespace {

DiskPlan plan_for(const DiskSettings& disk, const Settings& settings) {
  const auto log_with_socket = [sink = settings.log, socket = disk.socket](LogLevel level,
                                                                           std::string_view line) {
    log(sink, level, "{}: {}", socket, line);
  };
  return {.settings = disk,
          .options = {.writable = true,
                      .force = settings.force,
                      .name = initiator_name(disk.socket),
                      .control_timeout = settings.control_timeout,
                      .io_timeout = settings.io_timeout,
                      .fabric = settings.fabric,
                      .log = log_with_socket},
          .stop_timeout = settings.stop_timeout};
}

class RunningBridge final : public Bridge {
 public:
  ~RunningBridge() override {
    for (const auto& disk : disks_) disk->begin_stop();
  }

  Result<> start_workers(const std::vector<unsigned>& cpus) {
    const std::size_t count = os::worker_count(cpus);
    for (std::size_t number = 0; number < count; ++number) {
      const auto cpu = cpus.empty() ? std::nullopt : std::optional(cpus[number]);
      if (cpu) FARBLOCK_TRY(os::check_cpu(*cpu));
      auto signaller = virtio::Signaller::create();
      FARBLOCK_TRY(signaller);
      auto thread = os::LoopThread::start(fmt::format("fb-worker-{}", number), cpu);
      FARBLOCK_TRY(thread);
      workers_.push_back({number, std::move(*signaller), std::move(*thread)});
    }
    return {};
  }

  Result<> start_disks(const Settings& settings) {
    std::vector<std::unique_ptr<Channel>> channels;
    for (const DiskSettings& disk : settings.disks) {
      auto channel = open_vhost_channel(disk.socket);
      FARBLOCK_TRY(channel);
      channels.push_back(std::move(*channel));
    }
    std::vector<Worker*> in_turn;
    for (Worker& worker : workers_) in_turn.push_back(&worker);
    for (std::size_t i = 0; i < channels.size(); ++i) {
      auto disk =
          DiskServer::start(plan_for(settings.disks[i], settings), std::move(channels[i]), in_turn);
      FARBLOCK_TRY(disk);
      disks_.push_back(std::move(*disk));
      // Disks that use one queue each do not all get the first worker.
      std::rotate(in_turn.begin(), in_turn.begin() + 1, in_turn.end());
    }
    return {};
  }

  Result<> stop(Duration limit) override {
    const TimePoint deadline = after(os::now(), limit);
    for (const auto& disk : disks_) disk->begin_stop();
    std::vector<std::string> late;
    Result<> outcome;
    for (const auto& disk : disks_) {
      const auto stopped = disk->await_stop(deadline);
      if (!stopped) {
        late.push_back(disk->socket());
      } else if (!*stopped && outcome) {
        outcome = fail(stopped->error(), "{}", disk->socket());
      }
    }
    if (late.empty()) return outcome;
    return fail(Errc::kTimedOut, "{} did not drain and flush within {:g} s; check the target",
                join(late, ", "), in_seconds(limit));
  }

 private:
  std::vector<Worker> workers_;
  std::vector<std::unique_ptr<DiskServer>> disks_;
};

}  // namespace

Result<std::unique_ptr<Bridge>> Bridge::start(const Settings& settings) {
  FARBLOCK_TRY(os::install_bus_guard());
  auto bridge = std::make_unique<RunningBridge>();
  FARBLOCK_TRY(bridge->start_workers(settings.cpus));
  FARBLOCK_TRY(bridge->start_disks(settings));
  return bridge;
}

}  // namespace farblock::bridge
