// An epoll set that calls the owners of its sockets.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <span>

#include "os/fd.h"

namespace farblock::net {

/// Thread: one at a time.
class SocketSet {
 public:
  /// The owner of one socket. It calls forget() before it closes the socket or is destroyed.
  class Member {
   public:
    virtual void on_ready(std::uint32_t events) = 0;

   protected:
    virtual ~Member() = default;

   private:
    friend class SocketSet;
    std::uint32_t watched_ = 0;
  };

  explicit SocketSet(os::Epoll epoll) : epoll_(std::move(epoll)) {}

  [[nodiscard]] const os::Epoll& epoll() const { return epoll_; }
  /// Makes no system call if it already watches these events.
  Result<> watch(Member& member, int socket, std::uint32_t events);
  /// May be called from inside dispatch().
  void forget(Member& member, int socket);
  /// Calls a batch of the members that are ready, and returns whether there were any. Makes no
  /// system call while it watches no member.
  bool dispatch();

 private:
  os::Epoll epoll_;
  std::size_t member_count_ = 0;
  std::array<epoll_event, 64> events_{};
  std::span<epoll_event> batch_;
};

}  // namespace farblock::net
