#include "net/acceptor.h"

#include "os/socket/socket.h"

namespace farblock::net {

void Acceptor::on_ready(std::uint32_t /*events*/) {
  for (int count = 0; count < kAcceptsPerPoll; ++count) {
    // With no descriptor left it would be dropped, so unfinished handshakes give up theirs first.
    if (!os::Fd::duplicate(socket_) && (count != 0 || free_descriptors())) return;
    auto accepted = os::accept_connection(socket_);
    if (!accepted) return count_failure(accepted.error());
    if (!*accepted) return;
    if (std::exchange(failures_, 0) >= kMaxFailures) static_cast<void>(start_accepting());
    on_accepted(std::move(*accepted));
  }
}

void Acceptor::count_failure(const Error& error) {
  if (failures_ == 0) on_accept_failed(error);
  if (failures_ < kMaxFailures && ++failures_ == kMaxFailures) {
    static_cast<void>(sockets_.watch(*this, socket_, EPOLLIN | EPOLLET));
  }
}

}  // namespace farblock::net
