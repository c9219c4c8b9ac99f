// The descriptors that a worker sleeps on.
#pragma once

#include <sys/epoll.h>

#include <functional>
#include <utility>

#include "farblock/result.h"
#include "os/fd.h"

namespace farblock::fabric::verbs {

/// One descriptor's place in an epoll set, which it leaves when destroyed. The event's token is a
/// pointer to this.
class Watcher {
 public:
  Watcher(const os::Epoll& epoll, std::function<void()> on_readable)
      : epoll_(epoll), on_readable_(std::move(on_readable)) {}
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher() { stop(); }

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

}  // namespace farblock::fabric::verbs
