// One end's view of an shm link's memory and socket.
#pragma once

#include <bitset>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/providers/shm/layout.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::fabric::shm {

/// The link shares it with the regions that it has exported, which may outlive the link. Thread:
/// its link's, unless a call says otherwise.
class Channel {
 public:
  explicit Channel(os::Fd socket);

  /// The connecting end creates the memory, and sends its descriptor.
  Result<> send_memory();
  Result<> map_peer_memory(const os::Fd& fd);
  [[nodiscard]] bool has_memory() const { return own_ != nullptr; }

  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] Side& own() const { return *own_; }
  [[nodiscard]] Side& peer() const { return *peer_; }
  [[nodiscard]] bool peer_closed() const {
    return peer_->closed.load(std::memory_order_acquire) != 0;
  }
  /// Whether the peer has closed its socket or died, and so uses no region. Thread: any.
  [[nodiscard]] bool peer_hung_up() const;

  Result<> send(ControlMessage message, int fd = -1) const;
  Result<> send_proof(const ProofMessage& proof) const;

  /// Call it after the stores that the peer may wait for. The fence pairs with the one in arm().
  void wake_peer(std::uint32_t reasons) const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if ((peer_->wake_for.load(std::memory_order_relaxed) & reasons) != 0) ring_doorbell();
  }

  /// Asks the peer for a doorbell. The caller must check for work once more afterwards.
  void arm(std::uint32_t reasons) const {
    own_->wake_for.store(reasons, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  /// Revokes all our grants, and tells the peer. We must have no hazard flag set. The socket stays
  /// open for reading, to show when the peer has gone.
  void hang_up() const;
  /// Whether the peer has set the hazard flag of any of our grants.
  [[nodiscard]] bool peer_has_hazard() const;

  std::bitset<kMaxGrants> grants_in_use;

 private:
  Result<> map(const os::Fd& fd, Side Layout::*own, Side Layout::*peer);
  void ring_doorbell() const;

  os::Fd socket_;
  os::ForkHook fork_hook_{os::close_in_child(socket_.get())};
  os::Mapping memory_;
  Side* own_ = nullptr;
  Side* peer_ = nullptr;
};

}  // namespace farblock::fabric::shm
