// The thread that runs a control plane: gives it the time, and carries out its effects.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "os/random.h"
#include "os/thread/loop.h"
#include "target/control_plane.h"
#include "target/native/server.h"

namespace farblock::target {

/// Thread: any.
class ControlThread final : private ControlPlane::Effects, private os::Poller {
 public:
  /// Carries out the effects that concern connections and queues, which other threads own.
  /// Thread: the control thread. exports::Effects describes the two calls.
  class Router : public native::ControlHandler::Effects {
   public:
    virtual void close_queues(std::uint64_t session) = 0;
    virtual void session_over() {}

   protected:
    ~Router() = default;
  };

  /// `router` must last until halt(). Of `settings` it uses the log, the limits and the timeout.
  static Result<std::unique_ptr<ControlThread>> start(const Settings& settings, Router& router);
  /// Ends the thread. The object keeps its references to the volumes until it is destroyed.
  void halt() { thread_.reset(); }

  /// Applies `event` and waits for that, which never takes long.
  void call(const std::function<void(ControlPlane&)>& event);
  /// The function may outlive this object, and then does nothing.
  [[nodiscard]] const PostEvent& event_poster() const { return post_event_; }

  /// Brings the open volumes' used and free space up to date; see exports::measure_space().
  void measure_space();

  [[nodiscard]] exports::StallTimer& stall_timer() { return stall_timer_; }

  /// See SessionTable::stop(). The future is ready once the tables are idle. Call it only once.
  std::future<void> stop();

 private:
  ControlThread(const Settings& settings, Router& router, os::TimerFd timer,
                os::TimerFd stall_timer);

  void advance();
  bool poll() override;

  void reply(exports::ConnectionId id, protocol::Control reply) override {
    router_.reply(id, std::move(reply));
  }
  void hang_up(exports::ConnectionId id) override { router_.hang_up(id); }
  void admit(exports::ConnectionId id, Result<exports::QueueGrant> grant) override {
    router_.admit(id, std::move(grant));
  }
  void count_refusal(Errc cause) override { router_.count_refusal(cause); }
  void close_queues(std::uint64_t session) override { router_.close_queues(session); }
  void session_over() override { router_.session_over(); }
  void save(const exports::ExportedVolume& volume, const exports::VolumeState& state) override;
  void run(Job job) override;
  std::shared_ptr<const void> watch_job(const exports::ExportedVolume& volume, const char* what,
                                        const std::string& storage) override;
  std::uint64_t random_id() override { return os::random_id(); }

  Router& router_;
  ControlPlane control_;
  exports::StallTimer stall_timer_;
  os::TimerFd timer_;
  TimePoint due_ = TimePoint::max();
  std::optional<std::promise<void>> on_idle_;
  PostEvent post_event_;
  std::unique_ptr<os::LoopThread> thread_;
};

}  // namespace farblock::target
