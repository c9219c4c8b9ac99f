#include "fabric/providers/shm/channel.h"

#include <poll.h>

#include "os/error.h"

namespace farblock::fabric::shm {

Channel::Channel(os::Fd socket) : socket_(std::move(socket)) {
  // If the socket is too full to take a region's descriptor, that region only ever uses frames. The
  // kernel charges about 1 KiB for a packet.
  const int size_bytes = kMaxGrants * kKiB;
  setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &size_bytes, sizeof(size_bytes));
}

Result<> Channel::map(const os::Fd& fd, Side Layout::*own, Side Layout::*peer) {
  FARBLOCK_TRY(assign(
      memory_, os::Mapping::of_peer(fd.get(), 0, sizeof(Layout), os::Protection::kReadWrite)));
  Layout& layout = *reinterpret_cast<Layout*>(memory_.data());
  own_ = &(layout.*own);
  peer_ = &(layout.*peer);
  return {};
}

Result<> Channel::send_memory() {
  const auto fd = os::create_sealed_memory("farblock-link", sizeof(Layout));
  FARBLOCK_TRY(fd);
  FARBLOCK_TRY(map(*fd, &Layout::connector, &Layout::acceptor));
  return send({ControlMessage::kHello, kVersion}, fd->get());
}

Result<> Channel::map_peer_memory(const os::Fd& fd) {
  if (os::can_shrink(fd.get())) {
    return fail(Errc::kProtocol, "the peer's shared memory is not sealed against shrinking");
  }
  const Result<> mapped = map(fd, &Layout::acceptor, &Layout::connector);
  if (!mapped) return fail(mapped.error(), "cannot use the peer's shared memory");
  return {};
}

bool Channel::peer_hung_up() const {
  pollfd watched{.fd = socket(), .events = POLLRDHUP};
  return poll(&watched, 1, 0) > 0 && (watched.revents & (POLLRDHUP | POLLHUP)) != 0;
}

Result<> Channel::send(ControlMessage message, int fd) const {
  FARBLOCK_TRY(os::send_with_fds(socket(), bytes_of(message), {&fd, fd < 0 ? 0U : 1U}));
  return {};
}

Result<> Channel::send_proof(const ProofMessage& proof) const {
  struct Packet {
    ControlMessage message;
    ProofMessage proof;
  };
  FARBLOCK_TRY(os::send_with_fds(socket(), bytes_of(Packet{{ControlMessage::kProof, 0}, proof})));
  return {};
}

void Channel::ring_doorbell() const {
  if (peer_->wake_for.exchange(0, std::memory_order_relaxed) == 0) return;
  // A full socket wakes the peer as well, and a broken one is noticed where it is read.
  const ControlMessage doorbell{ControlMessage::kDoorbell, 0};
  ::send(socket(), &doorbell, sizeof(doorbell), MSG_NOSIGNAL | MSG_DONTWAIT);
}

void Channel::hang_up() const {
  if (has_memory()) {
    own_->closed.store(1, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  shutdown(socket(), SHUT_WR);
}

bool Channel::peer_has_hazard() const {
  if (grants_in_use.none()) return false;
  for (std::size_t index = 0; index < kMaxGrants; ++index) {
    if (grants_in_use[index] && own_->grants[index].hazard.load(std::memory_order_acquire) != 0) {
      return true;
    }
  }
  return false;
}

}  // namespace farblock::fabric::shm
