// Listening on an IP address, through UCX's connection managers.
#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <memory>
#include <string>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp/ucp_worker.h"
#include "os/thread/thread.h"

namespace farblock::fabric::ucx {

struct AcceptBacklog;

/// `ucp_worker` and `mailbox` belong to the provider's worker, which runs both from its poll().
Result<std::unique_ptr<ProviderListener>> listen_on_socket(UcpWorker& ucp_worker,
                                                           std::shared_ptr<os::Mailbox> mailbox,
                                                           const os::IpAddress& address,
                                                           OnIncoming on_incoming);

/// UCX's request points into its listener, so a listener that closes refuses those that still wait.
class SocketIncoming final : public Incoming {
 public:
  SocketIncoming(std::shared_ptr<AcceptBacklog> backlog, ucp_conn_request_h request);
  ~SocketIncoming() override;

  [[nodiscard]] const std::string& peer_name() const { return peer_name_; }
  /// Passes the request to `use`, which consumes it. Errors: kDisconnected if it has been refused.
  Result<> take(const std::function<Result<>(ucp_conn_request_h)>& use);

 private:
  std::shared_ptr<AcceptBacklog> backlog_;
  ucp_conn_request_h request_;
  std::string peer_name_ = "a UCX peer";
};

}  // namespace farblock::fabric::ucx
