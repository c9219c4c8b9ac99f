// Owners of file descriptors: any descriptor, and the kinds that wake a sleeping thread.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "farblock/result.h"
#include "os/clock.h"

struct epoll_event;

namespace farblock::os {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  static Result<Fd> duplicate(int fd);

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1);

 private:
  int fd_ = -1;
};

/// Succeeds if `count` more descriptors could be opened just now. It opens and closes them.
/// Errors: kNoResources, naming the limit.
Result<> check_spare_descriptors(std::size_t count);

/// Sleeps until `fd` is readable. Returns false if `timeout` passed or a signal came first.
bool wait_readable(int fd, Duration timeout);

/// Readable from signal() until clear(). Thread: any. Neither call blocks.
class EventFd {
 public:
  static Result<EventFd> create();
  [[nodiscard]] int fd() const { return fd_.get(); }
  void signal() const;
  void clear() const;

 private:
  explicit EventFd(Fd fd) : fd_(std::move(fd)) {}
  Fd fd_;
};

/// Readable from its expiry until clear() or the next start.
class TimerFd {
 public:
  static Result<TimerFd> create();
  [[nodiscard]] int fd() const { return fd_.get(); }
  void start_once(Duration delay) const;
  void start_periodic(Duration period) const;
  void stop() const;
  void clear() const;

 private:
  explicit TimerFd(Fd fd) : fd_(std::move(fd)) {}
  Fd fd_;
};

/// An epoll set. Its own descriptor is readable while a member is ready.
class Epoll {
 public:
  static Result<Epoll> create();
  [[nodiscard]] int fd() const { return fd_.get(); }
  Result<> add(int fd, std::uint32_t events, void* token) const;
  Result<> modify(int fd, std::uint32_t events, void* token) const;
  void remove(int fd) const;
  /// Returns the part of `out` that it filled. A timeout of 0 does not sleep; -1 has no limit.
  std::span<epoll_event> wait(std::span<epoll_event> out, int timeout_ms) const;

 private:
  explicit Epoll(Fd fd) : fd_(std::move(fd)) {}
  Result<> control(int operation, int fd, std::uint32_t events, void* token) const;
  Fd fd_;
};

}  // namespace farblock::os
