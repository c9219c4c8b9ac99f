// The floor under `tcp`: two spinning threads move requests and data over loopback with no
// protocol, as many in each system call as are ready, straight from and to their places.
// `spliced-read` hands the volume's pages to the socket with no copy.
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "floor.h"
#include "os/error.h"
#include "os/fd.h"

namespace farblock::bench {
namespace {

constexpr std::size_t kRequestBytes = 16;

class Splicer {
 public:
  Splicer() {
    std::array<int, 2> ends{};
    if (pipe(ends.data()) != 0 || fcntl(ends[0], F_SETPIPE_SZ, 256 * 1024) < 0) {
      die("cannot make a pipe: " + errno_error(errno).message);
    }
    out_ = os::Fd(ends[0]);
    in_ = os::Fd(ends[1]);
  }

  /// As sendmsg(). What the socket did not take waits in the pipe for the next call.
  ssize_t send(int socket, const msghdr& message) {
    if (piped_bytes_ == 0) {
      piped_bytes_ = vmsplice(in_.get(), message.msg_iov, message.msg_iovlen, SPLICE_F_NONBLOCK);
      if (piped_bytes_ < 0) die("cannot splice pages: " + errno_error(errno).message);
    }
    const ssize_t sent =
        splice(out_.get(), nullptr, socket, nullptr, piped_bytes_, SPLICE_F_NONBLOCK);
    if (sent > 0) piped_bytes_ -= sent;
    return sent;
  }

 private:
  os::Fd out_;
  os::Fd in_;
  ssize_t piped_bytes_ = 0;
};

/// One direction of a connection, at one end: messages of one size, each with a place in memory.
class Flow {
 public:
  Flow(std::size_t memory_bytes, std::size_t message_bytes, bool scattered)
      : memory_(random_memory(memory_bytes)),
        message_bytes_(message_bytes),
        places_(memory_bytes / message_bytes),
        scattered_(scattered) {}

  [[nodiscard]] std::uint64_t messages() const { return bytes_ / message_bytes_; }

  void splice_pages() { splicer_.emplace(); }

  /// One send or receive, for the messages before number `limit`.
  void move(int socket, bool sending, std::uint64_t limit) {
    std::size_t count = 0;
    std::size_t skip = bytes_ % message_bytes_;
    for (std::uint64_t next = messages(); next < limit && count < parts_.size(); ++next, skip = 0) {
      const std::uint64_t place = scattered_ ? tools::Random(next).below(places_) : next % places_;
      std::byte* start = memory_.data() + place * message_bytes_ + skip;
      if (count == 0 || end_of(parts_[count - 1]) != start) parts_[count++] = {start, 0};
      parts_[count - 1].iov_len += message_bytes_ - skip;
    }
    if (count == 0) return;
    msghdr message{.msg_iov = parts_.data(), .msg_iovlen = count};
    const ssize_t moved = splicer_  ? splicer_->send(socket, message)
                          : sending ? sendmsg(socket, &message, 0)
                                    : recvmsg(socket, &message, 0);
    if (moved < 0 && errno != EAGAIN) die(errno_error(errno).message);
    if (moved > 0) bytes_ += moved;
  }

 private:
  static std::byte* end_of(const iovec& part) {
    return static_cast<std::byte*>(part.iov_base) + part.iov_len;
  }

  os::Mapping memory_;
  std::size_t message_bytes_;
  std::size_t places_;
  bool scattered_;
  std::optional<Splicer> splicer_;
  std::uint64_t bytes_ = 0;
  std::array<iovec, 64> parts_{};
};

void run(const FloorArguments& arguments) {
  const std::size_t depth = arguments.depth;
  const bool reading = arguments.mode != "write";
  const std::array<os::Fd, 2> ends = connect_over_loopback();
  for (const os::Fd& end : ends) fcntl(end.get(), F_SETFL, O_NONBLOCK);
  Flow volume(arguments.volume_bytes, arguments.io_bytes, /*scattered=*/true);
  if (arguments.mode == "spliced-read") volume.splice_pages();

  const std::jthread server([&](const std::stop_token& stop) {
    must(os::pin_this_thread(arguments.server_cpu));
    Flow data = std::move(volume);
    Flow small(depth * kRequestBytes, kRequestBytes, /*scattered=*/false);
    Flow& in = reading ? small : data;
    Flow& out = reading ? data : small;
    while (!stop.stop_requested()) {
      in.move(ends[1].get(), /*sending=*/false, out.messages() + depth);
      out.move(ends[1].get(), /*sending=*/true, in.messages());
    }
  });

  must(os::pin_this_thread(arguments.client_cpu));
  Flow data(depth * arguments.io_bytes, arguments.io_bytes, /*scattered=*/false);
  Flow small(depth * kRequestBytes, kRequestBytes, /*scattered=*/false);
  Flow& in = reading ? data : small;
  Flow& out = reading ? small : data;
  std::vector<TimePoint> started(depth, os::now());
  tools::HdrHistogram latencies;
  const auto step = [&] {
    const std::uint64_t before = in.messages();
    out.move(ends[0].get(), /*sending=*/true, before + depth);
    in.move(ends[0].get(), /*sending=*/false, out.messages());
    if (in.messages() == before) return before;
    // Each answer starts the next request in its place.
    const TimePoint now = os::now();
    for (std::uint64_t done = before; done < in.messages(); ++done) {
      latencies.record(now - std::exchange(started[done % depth], now));
    }
    return in.messages();
  };
  measure(arguments.duration, step, &latencies);
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  farblock::bench::run({argc, argv, {"read", "spliced-read", "write"}});
}
