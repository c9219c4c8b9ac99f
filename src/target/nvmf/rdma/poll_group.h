// The NVMe/RDMA connections of one worker.
#pragma once

#include <memory>

#include "os/intrusive_list.h"
#include "os/rate_limiter.h"
#include "target/nvmf/rdma/sender.h"
#include "target/nvmf/server.h"

namespace farblock::target::nvmf::rdma {

class RdmaConnection;

/// Thread: its server's.
class RdmaPollGroup final : public PollGroup, private os::Poller {
 public:
  RdmaPollGroup(Server& owner, std::unique_ptr<api::Worker> worker)
      : server(owner), worker_(std::move(worker)) {}
  ~RdmaPollGroup() override;
  Result<> start() { return server.context.loop.watch(*this, worker_->fd()); }

  [[nodiscard]] api::Worker& worker() const { return *worker_; }
  void wake() { server.context.loop.wake(*this); }

  Server& server;
  os::IntrusiveList<RdmaConnection> to_submit;  ///< At the end of the next poll.
  os::RateLimiter logged_faults{20, std::chrono::seconds(10)};

 private:
  bool poll() override;
  bool arm() override { return to_submit.empty() && worker_->arm(); }

  std::unique_ptr<api::Worker> worker_;
};

}  // namespace farblock::target::nvmf::rdma
