// One end's view of an shm link's memory and socket.
#pragma once

#include <bitset>
#include <memory>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/providers/shm/layout.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::fabric::shm {

/// Shared with the regions that the link has exported, which may have to outwait it.
/// Thread: its link's, unless a call says otherwise.
class Channel {
 public:
  explicit Channel(os::Fd socket);

  /// The connecting end: makes the memory, and sends it.
  Result<> offer_memory();
  /// The accepting end: maps what the peer sent.
  Result<> take_memory(const os::Fd& fd);
  [[nodiscard]] bool has_memory() const { return own_ != nullptr; }

  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] Side& own() const { return *own_; }
  [[nodiscard]] Side& peer() const { return *peer_; }
  [[nodiscard]] bool peer_closed() const {
    return peer_->closed.load(std::memory_order_acquire) != 0;
  }
  /// Whether the peer has closed its socket or died, and so holds no mark. Thread: any.
  [[nodiscard]] bool peer_hung_up() const;

  Result<> send(Note note, int fd = -1) const;
  Result<> send_proof(const ProofMessage& message) const;

  /// After the stores that the peer may be waiting for. The fence pairs with the one in doze().
  void wake_peer(std::uint32_t reasons) const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if ((peer_->wake_for.load(std::memory_order_relaxed) & reasons) != 0) ring_bell();
  }

  /// Asks to be woken. Look for work once more after it.
  void doze(std::uint32_t reasons) const {
    own_->wake_for.store(reasons, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  /// Revokes all our grants, and lets the peer know. We must hold no mark. The socket stays open
  /// for reading, to show when the peer has gone.
  void hang_up() const;
  /// Whether the peer has marked any of our grants.
  [[nodiscard]] bool is_marked() const;

  std::bitset<kMaxGrants> grants_in_use;

 private:
  Result<Layout*> map(const os::Fd& fd);
  void ring_bell() const;

  os::Fd socket_;
  os::ForkHook fork_hook_{os::close_in_child(socket_.get())};
  os::Mapping memory_;
  Side* own_ = nullptr;
  Side* peer_ = nullptr;
};

}  // namespace farblock::fabric::shm
