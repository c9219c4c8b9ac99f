// The descriptors that a worker sleeps on.
#pragma once

#include <sys/epoll.h>

#include <functional>
#include <utility>

#include "farblock/result.h"
#include "os/fd.h"

namespace farblock::net::rdma {

/// Keeps one descriptor in an epoll set until stop() or destruction. The event's token is `this`.
class EpollRegistration {
 public:
  EpollRegistration(const os::Epoll& epoll, std::function<void()> on_readable)
      : epoll_(epoll), on_readable_(std::move(on_readable)) {}
  EpollRegistration(const EpollRegistration&) = delete;
  ~EpollRegistration() { stop(); }

  Result<> start(int fd) {
    Result<> added = epoll_.add(fd, EPOLLIN, this);
    if (added) fd_ = fd;
    return added;
  }
  void stop() {
    if (fd_ >= 0) epoll_.remove(std::exchange(fd_, -1));
  }
  void notify() const { on_readable_(); }

 private:
  const os::Epoll& epoll_;
  std::function<void()> on_readable_;
  int fd_ = -1;
};

}  // namespace farblock::net::rdma
