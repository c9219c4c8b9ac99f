// Turns the control plane's effects into tasks for a target's workers.
#pragma once

#include <memory>
#include <vector>

#include "target/control_thread.h"
#include "target/worker.h"

namespace farblock::target {

/// Thread: the control thread.
class WorkerRouter final : public ControlThread::Router {
 public:
  /// `workers` must be complete before the first effect. Both must last until
  /// ControlThread::halt().
  WorkerRouter(const std::vector<std::unique_ptr<Worker>>& workers, ConnectionLimiter& limiter)
      : workers_(workers), limiter_(limiter) {}

  void reply(ConnectionId id, protocol::Control reply) override {
    on_server(id.worker, &native::Server::reply, id, reply);
  }
  void hang_up(ConnectionId id) override { on_server(id.worker, &native::Server::hang_up, id); }
  void admit(ConnectionId id, Result<exports::QueueGrant> grant) override {
    on_server(id.worker, &native::Server::admit, id, grant);
  }
  void count_refusal(Errc cause) override { limiter_.count_refusal(cause); }
  void close_queues(std::uint64_t session) override {
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      on_server(i, &native::Server::close_queues, session);
    }
  }
  void session_over() override {
    for (const auto& worker : workers_) {
      worker->thread().loop().post([&each = *worker] { each.log_totals(); });
    }
  }

 private:
  /// Has the worker call `method` of its native server, with copies of `args`.
  template <typename Method, typename... Args>
  void on_server(std::size_t worker, Method method, const Args&... args) {
    native::Server& server = workers_[worker]->server();
    server.context.loop.post([&server, method, args...] { (server.*method)(args...); });
  }

  const std::vector<std::unique_ptr<Worker>>& workers_;
  ConnectionLimiter& limiter_;
};

}  // namespace farblock::target
