// An epoll set and a listener, for the providers that are built on sockets.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <span>

#include "fabric/provider.h"
#include "os/fd.h"
#include "os/process/fork.h"

namespace farblock::fabric {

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

struct IncomingSocket final : Incoming {
  explicit IncomingSocket(os::Fd accepted) : socket(std::move(accepted)) {}
  os::Fd socket;
};

class SocketListener final : public ProviderListener, private SocketSet::Member {
 public:
  /// `owner` keeps `socket` open, and is released with the listener. It delivers IncomingSockets.
  static Result<std::unique_ptr<ProviderListener>> start(SocketSet& sockets, int socket,
                                                         std::shared_ptr<void> owner,
                                                         ProviderAddress address,
                                                         OnIncoming on_incoming, LogCallback log);
  ~SocketListener() override { sockets_.forget(*this, socket_); }

  [[nodiscard]] ProviderAddress address() const override { return address_; }

 private:
  static constexpr int kAcceptsPerPoll = 32;
  // A failed accept drops a connection if it can. After a whole backlog of failures, only a new
  // connection wakes the listener, so that it cannot spin.
  static constexpr unsigned kMaxFailures = SOMAXCONN;

  SocketListener(SocketSet& sockets, int socket) : sockets_(sockets), socket_(socket) {}
  void on_ready(std::uint32_t events) override;
  void on_failure(const Error& error);

  SocketSet& sockets_;
  int socket_;
  std::shared_ptr<void> owner_;
  os::ForkHook fork_hook_{os::close_in_child(socket_)};
  ProviderAddress address_;
  OnIncoming on_incoming_;
  LogCallback log_;
  unsigned failures_ = 0;  // Consecutive ones.
};

}  // namespace farblock::fabric
