// The thread that runs the registry: gives it the time, and carries out what it decides.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "os/thread/loop.h"
#include "target/registry.h"
#include "target/worker.h"

namespace farblock::target {

/// Thread: any.
class Coordinator final : private Registry::Effects, private os::Poller {
 public:
  /// `workers` must be complete before the first event, and last until halt().
  static Result<std::unique_ptr<Coordinator>> start(
      const Settings& settings, const std::vector<std::unique_ptr<Worker>>& workers);
  /// Ends its thread. It keeps its share of each volume until it is destroyed.
  void halt() { thread_.reset(); }

  /// Applies `event` and waits for that, which never takes long.
  void call(const Registry::Event& event);
  [[nodiscard]] Status status();

  /// May be used after the coordinator is gone, and then does nothing.
  [[nodiscard]] const PostEvent& teller() const { return tell_; }

  /// See Registry::stop(). The future is ready once the registry is idle. Once only.
  std::future<void> stop();

 private:
  Coordinator(const Settings& settings, const std::vector<std::unique_ptr<Worker>>& workers,
              os::TimerFd timer);

  void advance();
  bool poll() override;
  template <typename Action>
  void on_worker(std::size_t index, Action action);

  void reply(ConnectionId link, protocol::Control reply) override;
  void hang_up(ConnectionId link) override;
  void admit(ConnectionId link, Result<exports::QueueGrant> admission) override;
  void close_queues(std::uint64_t session) override;
  void save(const ExportedVolume& volume, const VolumeState& state) override;
  void run(Registry::Job job) override;
  void session_over() override;
  std::uint64_t new_session_id() override;

  const std::vector<std::unique_ptr<Worker>>& workers_;
  Registry registry_;
  os::TimerFd timer_;
  TimePoint due_ = TimePoint::max();
  std::optional<std::promise<void>> on_idle_;
  PostEvent tell_;
  std::unique_ptr<os::LoopThread> thread_;
};

}  // namespace farblock::target
