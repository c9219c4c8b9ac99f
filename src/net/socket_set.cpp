#include "net/socket_set.h"

#include "os/error.h"

namespace farblock::net {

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

}  // namespace farblock::net
