#include "net/splice_pipe_pool.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

#include "os/text/units.h"

namespace farblock::net {
namespace {

// All of a user's pipes share 64 MiB by default. A connection that gets no pipe copies, and a
// worker that has met that limit asks for no more.
constexpr unsigned kMaxPipes = 4;
constexpr int kPipeBytes = 256 * kKiB;

// These come from a system call filter, or a kernel that cannot splice to this socket.
bool is_refusal(int number) { return number == EPERM || number == ENOSYS || number == EINVAL; }

}  // namespace

std::optional<SplicePipePool::Pipe> SplicePipePool::take() {
  if (forbidden_) return std::nullopt;
  if (!free_.empty()) {
    Pipe pipe = std::move(free_.back());
    free_.pop_back();
    return pipe;
  }
  std::array<int, 2> ends{};
  if (count_ == kMaxPipes || pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC) != 0) return std::nullopt;
  Pipe pipe{os::Fd(ends[0]), os::Fd(ends[1])};
  forbidden_ = fcntl(ends[0], F_SETPIPE_SZ, kPipeBytes) < 0;
  if (forbidden_) return std::nullopt;
  free_.reserve(++count_);
  return pipe;
}

std::optional<IoResult> SplicePipePool::Splicer::send(int socket, std::span<iovec> iovecs) {
  const auto give_up = [this] {
    pool_.forbidden_ |= is_refusal(errno);
    drop();
    return std::nullopt;
  };
  if (!pipe_) {
    if (pipe_ = pool_.take(); !pipe_) return std::nullopt;
    const ssize_t piped =
        vmsplice(pipe_->in.get(), iovecs.data(), iovecs.size(), SPLICE_F_NONBLOCK);
    if (piped <= 0) return give_up();
    piped_bytes_ = piped;
  }
  const ssize_t sent =
      splice(pipe_->out.get(), nullptr, socket, nullptr, piped_bytes_, SPLICE_F_NONBLOCK);
  if (sent < 0 && is_refusal(errno)) return give_up();
  const IoResult io = io_result_of(sent);
  piped_bytes_ -= io.size_bytes;
  if (piped_bytes_ == 0) pool_.free_.push_back(*std::exchange(pipe_, std::nullopt));
  return io;
}

void SplicePipePool::Splicer::drop() {
  if (pipe_) --pool_.count_;
  pipe_.reset();
  piped_bytes_ = 0;
}

}  // namespace farblock::net
