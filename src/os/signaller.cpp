// Signalling through Linux's native asynchronous I/O, which containers allow, unlike io_uring.
#include "os/signaller.h"

#include <linux/aio_abi.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "os/error.h"
#include "os/file.h"

namespace farblock::os {

constexpr unsigned kReapEvery = 64;

Result<> check_eventfd(int fd) {
  // Timers, epoll sets and their kin are on the same filesystem, but refuse the write. Adding zero
  // to an eventfd never blocks, and changes nothing.
  if (filesystem_type(fd) == ANON_INODE_FS_MAGIC && eventfd_write(fd, 0) == 0) return {};
  return fail(Errc::kInvalidArgument, "the descriptor must be an eventfd");
}

Result<std::unique_ptr<Signaller>> Signaller::create() {
  auto own = EventFd::create();
  FARBLOCK_TRY(own);
  return std::unique_ptr<Signaller>(new Signaller(std::move(*own)));
}

Signaller::Signaller(EventFd always_writable) : always_writable_(std::move(always_writable)) {
  if (syscall(SYS_io_setup, kReapEvery, &context_) != 0) context_ = 0;
}

Signaller::~Signaller() {
  if (context_ != 0) syscall(SYS_io_destroy, context_);
}

bool Signaller::signal_by_completion(int eventfd) {
  iocb operation{};
  operation.aio_lio_opcode = IOCB_CMD_POLL;
  operation.aio_fildes = always_writable_.fd();
  operation.aio_buf = POLLOUT;
  operation.aio_flags = IOCB_FLAG_RESFD;
  operation.aio_resfd = eventfd;
  iocb* list = &operation;
  if (syscall(SYS_io_submit, context_, 1L, &list) != 1) return false;
  if (++unreaped_ == kReapEvery) {
    std::array<io_event, kReapEvery> events;
    syscall(SYS_io_getevents, context_, 0L, events.size(), events.data(), nullptr);
    unreaped_ = 0;
  }
  return true;
}

void Signaller::signal(int eventfd) {
  if (context_ != 0 && signal_by_completion(eventfd)) return;
  pollfd room{.fd = eventfd, .events = POLLOUT};
  if (poll(&room, 1, 0) > 0 && (room.revents & POLLOUT) != 0) eventfd_write(eventfd, 1);
}

}  // namespace farblock::os
