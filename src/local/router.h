// Connects a host's control plane with its sessions and its workers.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "local/worker.h"
#include "target/control_thread.h"

namespace farblock::local {

/// A session takes the native protocol's control steps, as calls. So both ends of an attach are
/// the same code as with a target. Thread: any, once the two members are set.
class Router final : public target::ControlThread::Router {
 public:
  using ConnectionId = exports::ConnectionId;
  /// Runs on the control thread, with a reply or a notice. An error ends the connection.
  using Receiver = std::function<void(ConnectionId, Result<protocol::Control>)>;

  /// The receiver is kept, and may be called, until some time after disconnect().
  ConnectionId connect(Receiver receiver);
  void send(ConnectionId id, protocol::Control request);
  void disconnect(ConnectionId id);
  /// Sends the requests on a connection of their own, and blocks until the last has its reply. All
  /// others must be steps that are answered at once. Errors: the first refusal; kTimedOut.
  Result<protocol::Control> call(const std::vector<protocol::Control>& requests, Duration timeout);

  target::PostEvent post_event;
  std::vector<std::unique_ptr<Worker>> workers;

 private:
  void reply(ConnectionId id, protocol::Control reply) override;
  void hang_up(ConnectionId id) override;
  void admit(ConnectionId id, Result<exports::QueueGrant> grant) override;
  void close_queues(std::uint64_t session) override;

  std::atomic<std::uint64_t> last_number_{0};
  std::map<ConnectionId, Receiver> receivers_;  // Thread: the control thread.
};

}  // namespace farblock::local
