// An identifier of the RDMA connection manager, which is to RDMA what a socket is to TCP.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "farblock/result.h"
#include "net/rdma/device/handles.h"
#include "os/bytes.h"
#include "os/process/fork.h"
#include "os/socket/socket.h"

namespace farblock::net::rdma {

/// A copy of an event, which has been acknowledged.
struct CmEvent {
  rdma_cm_event_type type;
  int status = 0;
  std::vector<std::byte> private_data;
  std::uint8_t outgoing_reads = 0;  ///< How many of our reads the peer takes at once.
  Owned<rdma_cm_id> requester;      ///< Of a connect request.
};

/// How many RDMA reads may be in flight on a connection.
struct ReadDepths {
  std::uint8_t outgoing = 0;
  std::uint8_t incoming = 0;
};

/// It has an event channel of its own, so it can move to any thread. No call blocks.
class CmId {
 public:
  static Result<CmId> create();
  /// Moves a connect request from its listener's event channel to a new one. If that fails, it
  /// rejects the request with the private data `if_exhausted`.
  static Result<CmId> take_over(Owned<rdma_cm_id> requester, Bytes if_exhausted);

  CmId(CmId&&) noexcept = default;
  /// `other` gets the old identifier, which must be destroyed before its channel.
  CmId& operator=(CmId&& other) noexcept {
    channel_.swap(other.channel_);
    fork_hook_.swap(other.fork_hook_);
    id_.swap(other.id_);
    return *this;
  }

  [[nodiscard]] rdma_cm_id* get() const { return id_.get(); }
  [[nodiscard]] int fd() const { return channel_->fd; }
  std::optional<CmEvent> next_event();

  Result<> bind(os::IpAddress address);
  Result<> listen();
  /// Sets the traffic class, if one is given. RoCE also derives its VLAN priority from it.
  Result<> set_type_of_service(std::optional<std::uint8_t> value);

  // The steps of connecting. An event answers each of the first three.
  Result<> resolve_address(std::optional<os::IpAddress> source, os::IpAddress peer);
  Result<> resolve_route();
  Result<> connect(const ibv_qp& pair, ReadDepths reads, Bytes private_data);
  Result<> establish();

  Result<> accept(const ibv_qp& pair, ReadDepths reads, Bytes private_data);
  void reject(Bytes private_data);
  /// Tells the peer, if the connection is established. Harmless in any state.
  void disconnect();
  /// Disconnects or rejects in any state. No other call may follow.
  void destroy() { id_.reset(); }

  [[nodiscard]] auto local_address() const {
    return os::IpAddress::from(rdma_get_local_addr(get()));
  }
  [[nodiscard]] auto peer_address() const { return os::IpAddress::from(rdma_get_peer_addr(get())); }

 private:
  CmId() = default;
  Result<> open_channel();

  Owned<rdma_event_channel> channel_;
  std::unique_ptr<os::ForkHook> fork_hook_;
  Owned<rdma_cm_id> id_;
};

/// Whether the peer's kernel has rejected us because it still has a connection to a queue pair of
/// our number, as it may after we have restarted. It drops that one as it rejects us.
bool is_stale_reject(const CmEvent& event);

Error explain(const CmEvent& event);

}  // namespace farblock::net::rdma
