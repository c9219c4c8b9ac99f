// The thread that runs a target's control plane: gives it the time, and carries out its effects.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "os/random.h"
#include "os/thread/loop.h"
#include "target/control_plane.h"
#include "target/worker.h"

namespace farblock::target {

/// Thread: any.
class ControlThread final : private ControlPlane::Effects, private os::Poller {
 public:
  /// `workers` must be complete before the first event. It and `limiter` must last until halt().
  static Result<std::unique_ptr<ControlThread>> start(
      const Settings& settings, const std::vector<std::unique_ptr<Worker>>& workers,
      ConnectionLimiter& limiter);
  /// Ends the thread. The object keeps its references to the volumes until it is destroyed.
  void halt() { thread_.reset(); }

  /// Applies `event` and waits for that, which never takes long.
  void call(const std::function<void(ControlPlane&)>& event);
  /// The function may outlive this object, and then does nothing.
  [[nodiscard]] const PostEvent& event_poster() const { return post_event_; }

  /// See SessionTable::stop(). The future is ready once the tables are idle. Call it only once.
  std::future<void> stop();

 private:
  ControlThread(const Settings& settings, const std::vector<std::unique_ptr<Worker>>& workers,
                ConnectionLimiter& limiter, os::TimerFd timer);

  void advance();
  bool poll() override;
  /// Has the worker call `method` of its native server, with copies of `args`.
  template <typename Method, typename... Args>
  void on_server(std::size_t worker, Method method, const Args&... args) {
    native::Server& server = workers_[worker]->server();
    server.context.loop.post([&server, method, args...] { (server.*method)(args...); });
  }

  void reply(exports::ConnectionId id, protocol::Control reply) override;
  void hang_up(exports::ConnectionId id) override;
  void admit(exports::ConnectionId id, Result<exports::QueueGrant> grant) override;
  void count_refusal(Errc cause) override { limiter_.count_refusal(cause); }
  void close_queues(std::uint64_t session) override;
  void session_over() override;
  void save(const exports::ExportedVolume& volume, const exports::VolumeState& state) override;
  void run(Job job) override;
  std::uint64_t random_id() override { return os::random_id(); }

  const std::vector<std::unique_ptr<Worker>>& workers_;
  ConnectionLimiter& limiter_;
  ControlPlane control_;
  os::TimerFd timer_;
  TimePoint due_ = TimePoint::max();
  std::optional<std::promise<void>> on_idle_;
  PostEvent post_event_;
  std::unique_ptr<os::LoopThread> thread_;
};

}  // namespace farblock::target
