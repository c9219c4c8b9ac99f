// Accepts the connections of a listening socket, and goes on when descriptors run out.
#pragma once

#include <sys/socket.h>

#include <functional>

#include "net/socket_set.h"

namespace farblock::net {

/// Thread: its set's.
class Acceptor : private SocketSet::Member {
 public:
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;

 protected:
  /// Borrows both. The socket must stay open until stop_accepting().
  Acceptor(SocketSet& sockets, int socket) : sockets_(sockets), socket_(socket) {}
  ~Acceptor() override { stop_accepting(); }

  Result<> start_accepting() { return sockets_.watch(*this, socket_, EPOLLIN); }
  void stop_accepting() { sockets_.forget(*this, socket_); }

  virtual void on_accepted(os::Fd socket) = 0;
  /// Called only for the first of several failures in a row.
  virtual void on_accept_failed(const Error& error) = 0;
  /// Descriptors have run out. Returns true if some will be freed, so that the connection can wait.
  virtual bool free_descriptors() = 0;

 private:
  static constexpr int kAcceptsPerPoll = 32;
  // A failed accept drops a connection if it can. After a whole backlog of failures, only a new
  // connection wakes the listener, so that it cannot spin.
  static constexpr unsigned kMaxFailures = SOMAXCONN;

  void on_ready(std::uint32_t events) override;
  void count_failure(const Error& error);

  SocketSet& sockets_;
  int socket_;
  unsigned failures_ = 0;  // Consecutive ones.
};

}  // namespace farblock::net
