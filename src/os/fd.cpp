#include "os/fd.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "os/error.h"

namespace farblock::os {
namespace {

timespec to_timespec(Duration duration) {
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(duration);
  return {.tv_sec = seconds.count(), .tv_nsec = (duration - seconds).count()};
}

void set_timer(int fd, Duration delay, Duration period) {
  const itimerspec setting{.it_interval = to_timespec(period), .it_value = to_timespec(delay)};
  timerfd_settime(fd, 0, &setting, nullptr);
}

void drain_counter(int fd) {
  eventfd_t count = 0;
  eventfd_read(fd, &count);
}

}  // namespace

Result<Fd> Fd::duplicate(int fd) {
  Fd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) return fail_errno("cannot duplicate descriptor {}", fd);
  return copy;
}

void Fd::reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

// Linux does not say how many descriptors are left, so this tries.
Result<> check_spare_descriptors(std::size_t count) {
  std::vector<Fd> spares;
  spares.reserve(count);
  while (spares.size() < count) {
    if (!spares.emplace_back(eventfd(0, EFD_CLOEXEC))) return fail(errno_error(errno));
  }
  return {};
}

bool wait_readable(int fd, Duration timeout) {
  pollfd watched{.fd = fd, .events = POLLIN};
  const timespec limit = to_timespec(std::max(timeout, Duration::zero()));
  return ppoll(&watched, 1, &limit, nullptr) > 0;
}

Result<EventFd> EventFd::create() {
  Fd fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!fd) return fail_errno("cannot create an eventfd");
  return EventFd(std::move(fd));
}

void EventFd::signal() const { eventfd_write(fd(), 1); }
void EventFd::clear() const { drain_counter(fd()); }

Result<TimerFd> TimerFd::create() {
  Fd fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!fd) return fail_errno("cannot create a timer");
  return TimerFd(std::move(fd));
}

// A delay of zero would stop the timer.
void TimerFd::start_once(Duration delay) const {
  set_timer(fd(), std::max(delay, Duration(1)), {});
}
void TimerFd::start_periodic(Duration period) const { set_timer(fd(), period, period); }
void TimerFd::stop() const { set_timer(fd(), {}, {}); }
void TimerFd::clear() const { drain_counter(fd()); }

Result<Epoll> Epoll::create() {
  Fd fd(epoll_create1(EPOLL_CLOEXEC));
  if (!fd) return fail_errno("cannot create an epoll set");
  return Epoll(std::move(fd));
}

Result<> Epoll::control(int operation, int fd, std::uint32_t events, void* token) const {
  epoll_event event{.events = events, .data = {.ptr = token}};
  if (epoll_ctl(fd_.get(), operation, fd, &event) != 0) {
    return fail_errno("cannot watch descriptor {}", fd);
  }
  return {};
}

Result<> Epoll::add(int fd, std::uint32_t events, void* token) const {
  return control(EPOLL_CTL_ADD, fd, events, token);
}

Result<> Epoll::modify(int fd, std::uint32_t events, void* token) const {
  return control(EPOLL_CTL_MOD, fd, events, token);
}

void Epoll::remove(int fd) const { epoll_ctl(fd_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::span<epoll_event> Epoll::wait(std::span<epoll_event> out, int timeout_ms) const {
  const int count = epoll_wait(fd(), out.data(), static_cast<int>(out.size()), timeout_ms);
  return out.first(static_cast<std::size_t>(std::max(count, 0)));
}

}  // namespace farblock::os
