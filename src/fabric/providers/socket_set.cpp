#include "fabric/providers/socket_set.h"

#include "os/error.h"

namespace farblock::fabric {

Result<> SocketSet::watch(Member& member, int socket, std::uint32_t events) {
  if (member.watched_ == events) return {};
  FARBLOCK_TRY(member.watched_ == 0 ? epoll_.add(socket, events, &member)
                                    : epoll_.modify(socket, events, &member));
  if (std::exchange(member.watched_, events) == 0) ++member_count_;
  return {};
}

void SocketSet::forget(Member& member, int socket) {
  if (std::exchange(member.watched_, 0) == 0) return;
  --member_count_;
  epoll_.remove(socket);
  for (epoll_event& event : batch_) {
    if (event.data.ptr == &member) event.data.ptr = nullptr;
  }
}

bool SocketSet::dispatch() {
  if (member_count_ == 0) return false;
  batch_ = epoll_.wait(events_, 0);
  bool called = false;
  for (const epoll_event& event : batch_) {
    if (event.data.ptr == nullptr) continue;
    static_cast<Member*>(event.data.ptr)->on_ready(event.events);
    called = true;
  }
  batch_ = {};
  return called;
}

Result<std::unique_ptr<ProviderListener>> SocketListener::start(SocketSet& sockets, int socket,
                                                                std::shared_ptr<void> owner,
                                                                ProviderAddress address,
                                                                OnIncoming on_incoming,
                                                                LogCallback log) {
  std::unique_ptr<SocketListener> listener(new SocketListener(sockets, socket));
  listener->owner_ = std::move(owner);
  listener->address_ = std::move(address);
  listener->on_incoming_ = std::move(on_incoming);
  listener->log_ = std::move(log);
  FARBLOCK_TRY(sockets.watch(*listener, socket, EPOLLIN));
  return std::unique_ptr<ProviderListener>(std::move(listener));
}

void SocketListener::on_ready(std::uint32_t /*events*/) {
  for (int count = 0; count < kAcceptsPerPoll; ++count) {
    // With no descriptor left it would be dropped, so unfinished handshakes give up theirs first.
    if (!os::Fd::duplicate(socket_) &&
        (count != 0 || (reclaim_descriptors && reclaim_descriptors())))
      return;
    auto accepted = os::accept_connection(socket_);
    if (!accepted) return on_failure(accepted.error());
    if (!*accepted) return;
    if (std::exchange(failures_, 0) >= kMaxFailures) {
      static_cast<void>(sockets_.watch(*this, socket_, EPOLLIN));
    }
    on_incoming_(std::make_unique<IncomingSocket>(std::move(*accepted)));
  }
}

void SocketListener::on_failure(const Error& error) {
  if (failures_ == 0) log(log_, LogLevel::kWarning, "{}", error.message);
  if (failures_ < kMaxFailures && ++failures_ == kMaxFailures) {
    static_cast<void>(sockets_.watch(*this, socket_, EPOLLIN | EPOLLET));
  }
}

}  // namespace farblock::fabric
