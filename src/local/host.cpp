#include "local/host.h"

#include <atomic>
#include <future>
#include <optional>

#include "local/router.h"
#include "local/session.h"
#include "os/error.h"
#include "target/served_volumes.h"

namespace farblock::local {
namespace {

constexpr Duration kStopInHalt = std::chrono::seconds(4);

class RunningHost final : public Host {
 public:
  ~RunningHost() override {
    if (control_thread_) control_thread_->halt();
  }

  Result<> start(const Settings& settings) {
    FARBLOCK_TRY(
        assign(control_thread_,
               target::ControlThread::start(
                   {.control_timeout = settings.control_timeout, .log = settings.log}, router_)));
    router_.post_event = control_thread_->event_poster();
    for (os::LoopThread* thread : settings.workers) {
      auto worker = Worker::create(router_.workers.size(), *thread, settings.log,
                                   router_.post_event, control_thread_->stall_timer());
      FARBLOCK_TRY(worker);
      router_.workers.push_back(std::move(*worker));
    }
    volumes_.emplace(*control_thread_, settings.state_folder, plain_memory,
                     settings.workers.size());
    return {};
  }

  Result<> add_volume(target::NamedVolume named) override {
    if (named.name.empty() || named.name.size() > protocol::kMaxNameBytes) {
      return fail(Errc::kInvalidArgument, "a volume's name has 1 to {} bytes: '{}'",
                  protocol::kMaxNameBytes, printable(named.name));
    }
    return volumes_->add(std::move(named));
  }

  Result<> remove_volume(const std::string& name, Duration timeout) override {
    return volumes_->remove(name, timeout);
  }

  void set_limits(const std::string& name, block::Limits limits) override {
    volumes_->set_limits(name, limits);
  }

  target::Status status() override {
    control_thread_->measure_space();
    target::Status status;
    control_thread_->call(
        [&](target::ControlPlane& control) { status.volumes = control.volumes.status(); });
    return status;
  }

  Result<std::shared_ptr<initiator::Session>> open_session(
      Source source, const DiskOptions& options,
      initiator::SessionOptions session_options) override {
    return start_session(router_, std::move(source), options, std::move(session_options));
  }

  Result<std::uint64_t> resize_volume(const std::string& name, std::uint64_t size_bytes,
                                      Duration timeout) override {
    protocol::Control resize{.step = protocol::Step::kResize};
    resize.set_body(protocol::Resize{size_bytes});
    const auto reply =
        router_.call({{.step = protocol::Step::kQuery, .text = name}, resize}, timeout);
    FARBLOCK_TRY(reply);
    return reply->body_as<protocol::VolumeDescriptor>()->size_bytes.get();
  }

  Result<> stop(Duration timeout) override {
    if (stopped_.exchange(true)) return {};
    const TimePoint start = os::now();
    const bool idle =
        control_thread_->stop().wait_until(after(start, timeout / 2)) == std::future_status::ready;
    FARBLOCK_TRY(volumes_->flush_all(after(start, timeout)));
    if (idle) return {};
    return fail(Errc::kTimedOut,
                "a volume kept requests from finishing; all that was acknowledged is flushed");
  }

  void halt() override {
    static_cast<void>(stop(kStopInHalt));
    control_thread_->halt();
    for (const auto& worker : router_.workers) worker->await_volumes();
  }

 private:
  std::optional<target::ServedVolumes> volumes_;
  std::unique_ptr<target::ControlThread> control_thread_;  // Keeps removed volumes that are in use.
  Router router_;
  std::atomic<bool> stopped_{false};
};

}  // namespace

Result<std::unique_ptr<Host>> Host::start(const Settings& settings) {
  auto host = std::make_unique<RunningHost>();
  FARBLOCK_TRY(host->start(settings));
  return std::unique_ptr<Host>(std::move(host));
}

}  // namespace farblock::local
