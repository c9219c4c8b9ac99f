// The floor under many disks on `tcp`: DEPTH reads, spread over 64 loopback connections, with no
// protocol. Each of two threads plays both ends of its connections, so neither waits nor polls.
#include <sys/socket.h>

#include <atomic>
#include <span>
#include <thread>
#include <vector>

#include "floor.h"
#include "os/fd.h"

namespace farblock::bench {
namespace {

constexpr std::size_t kConnections = 64;
constexpr std::size_t kRequestBytes = 16;
// One thread sends and then receives, so a connection's data must fit into its socket.
constexpr std::size_t kMaxBatchBytes = 32768;

void send_across(const os::Fd& from, std::span<iovec> parts, const os::Fd& to,
                 std::span<std::byte> buffer) {
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const auto size = static_cast<ssize_t>(buffer.size());
  if (sendmsg(from.get(), &message, MSG_NOSIGNAL) != size ||
      recv(to.get(), buffer.data(), buffer.size(), MSG_WAITALL) != size) {
    die("a transfer failed: " + errno_error(errno).message);
  }
}

/// One thread's half of the connections.
class Connections {
 public:
  Connections(const FloorArguments& arguments, const os::Mapping& volume, std::uint64_t seed)
      : volume_(volume),
        io_bytes_(arguments.io_bytes),
        random_(seed),
        parts_(arguments.depth / kConnections),
        requests_(parts_.size() * kRequestBytes),
        data_(parts_.size() * io_bytes_) {
    if (data_.empty() || data_.size() > kMaxBatchBytes) {
      die("each of 64 connections needs at least one read, and at most 32 KiB");
    }
    for (auto& ends : ends_) ends = connect_over_loopback();
  }

  /// Makes the next connection's reads, and returns how many.
  std::size_t exchange() {
    const auto& [client, server] = ends_[next_++ % ends_.size()];
    iovec requests{requests_.data(), requests_.size()};
    send_across(client, {&requests, 1}, server, requests_);
    for (iovec& part : parts_) {
      part = {volume_.data() + random_.below(volume_.size() / io_bytes_) * io_bytes_, io_bytes_};
    }
    send_across(server, parts_, client, data_);
    return parts_.size();
  }

 private:
  const os::Mapping& volume_;
  const std::size_t io_bytes_;
  tools::Random random_;
  std::vector<iovec> parts_;
  std::vector<std::byte> requests_;
  std::vector<std::byte> data_;
  std::array<std::array<os::Fd, 2>, kConnections / 2> ends_;
  std::size_t next_ = 0;
};

void run(const FloorArguments& arguments) {
  const os::Mapping volume = random_memory(arguments.volume_bytes);
  Connections own(arguments, volume, 1);
  Connections others(arguments, volume, 2);
  std::atomic<std::uint64_t> reads{0};
  const std::jthread other([&](const std::stop_token& stop) {
    must(os::pin_this_thread(arguments.server_cpu));
    while (!stop.stop_requested()) reads += others.exchange();
  });
  must(os::pin_this_thread(arguments.client_cpu));
  reads = 0;
  measure(arguments.duration, [&] { return reads += own.exchange(); });
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) { farblock::bench::run({argc, argv, {"read"}}); }
