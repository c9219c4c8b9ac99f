// Turns the control plane's effects into tasks for a target's workers.
#pragma once

#include <memory>
#include <vector>

#include "target/control_thread.h"
#include "target/worker.h"

namespace farblock::target {

/// Thread: the control thread.
class WorkerRouter final : public ControlThread::Router, public nvmf::Control::Effects {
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
      on_server(i, &nvmf::Server::close_queues, session);
    }
  }
  void session_over() override {
    for (const auto& worker : workers_) {
      worker->thread().loop().post([&each = *worker] { each.log_totals(); });
    }
  }

  void complete(ConnectionId id, const nvme::Command& command, nvme::Reply reply) override {
    on_server(id.worker, &nvmf::Server::complete, id, command, reply);
  }
  void count_under_key(ConnectionId id, const std::string& key_name) override {
    on_server(id.worker, &nvmf::Server::count_under_key, id, key_name);
  }
  void start_io(ConnectionId id, nvmf::IoGrant grant) override {
    on_server(id.worker, &nvmf::Server::start_io, id, grant);
  }
  void set_write_access(ConnectionId id, nvmf::WriteAccess access) override {
    on_server(id.worker, &nvmf::Server::set_write_access, id, access);
  }
  void close(ConnectionId id) override { on_server(id.worker, &nvmf::Server::close, id); }

 private:
  /// Has the worker call `method` of its native or its NVMe server, with copies of `args`.
  template <typename Server, typename Method, typename... Args>
  void on_server(std::size_t worker, Method Server::*method, const Args&... args) {
    Server* server = nullptr;
    if constexpr (std::is_same_v<Server, native::Server>) {
      server = &workers_[worker]->server();
    } else {
      server = &workers_[worker]->nvme_server();
    }
    server->context.loop.post([server, method, args...] { (server->*method)(args...); });
  }

  const std::vector<std::unique_ptr<Worker>>& workers_;
  ConnectionLimiter& limiter_;
};

}  // namespace farblock::target
