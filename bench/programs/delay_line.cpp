// A link with a long round trip, for kernels with and without netem.
//
// It makes the TUN device of the given name, and sends each IPv4 packet back into it after half the
// round trip, with its two addresses swapped. So if the device has 192.0.2.1/24, a connection to
// 192.0.2.2 reaches 192.0.2.1 with that round trip, and TCP's windows work as on a real link. It
// drops nothing, and its speed has no limit but the processor.
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

// With offloads, a virtio-net header comes first, and a packet holds up to 64 KiB of segments.
constexpr std::size_t kHeaderBytes = 10;
constexpr std::size_t kSourceAt = kHeaderBytes + 12;
constexpr std::size_t kAddressBytes = 4;
constexpr int kPacketsPerTurn = 16;
using Buffer = std::array<unsigned char, kHeaderBytes + 65536>;

struct Packet {
  std::unique_ptr<Buffer> buffer;
  std::size_t size_bytes;
  Clock::time_point due;
};

[[noreturn]] void die(const char* what) {
  std::perror(what);
  std::_Exit(1);
}

int make_device(const char* name) {
  const int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
  ifreq request{};
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  std::strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  if (device < 0 || ioctl(device, TUNSETIFF, &request) != 0 ||
      ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
    die("cannot make a TUN device");
  }
  return device;
}

class DelayLine {
 public:
  DelayLine(int device, Clock::duration delay) : device_(device), delay_(delay) {}

  [[noreturn]] void run() {
    for (;;) {
      const bool received = receive();
      if (!send() && !received) sleep();
    }
  }

 private:
  bool receive() {
    for (int count = 0; count < kPacketsPerTurn; ++count) {
      if (spare_.empty()) spare_.push_back(std::make_unique_for_overwrite<Buffer>());
      unsigned char* const bytes = spare_.back()->data();
      const ssize_t size = read(device_, bytes, sizeof(Buffer));
      if (size < 0) return count != 0;
      if (bytes[kHeaderBytes] >> 4 != 4) continue;
      // Checksums are sums, so this leaves them right.
      unsigned char* const destination = bytes + kSourceAt + kAddressBytes;
      std::swap_ranges(bytes + kSourceAt, destination, destination);
      packets_.push_back(
          {std::move(spare_.back()), static_cast<std::size_t>(size), Clock::now() + delay_});
      spare_.pop_back();
    }
    return true;
  }

  bool send() {
    for (int count = 0; count < kPacketsPerTurn; ++count) {
      if (packets_.empty() || packets_.front().due > Clock::now()) return count != 0;
      Packet& packet = packets_.front();
      if (write(device_, packet.buffer->data(), packet.size_bytes) < 0) die("cannot send a packet");
      spare_.push_back(std::move(packet.buffer));
      packets_.pop_front();
    }
    return true;
  }

  void sleep() const {
    const std::chrono::nanoseconds left =
        packets_.empty() ? std::chrono::seconds(1) : packets_.front().due - Clock::now();
    const timespec timeout{0, std::clamp<long>(left.count(), 0, 999'999'999)};
    pollfd watched{device_, POLLIN, 0};
    ppoll(&watched, 1, &timeout, nullptr);
  }

  const int device_;
  const Clock::duration delay_;
  std::deque<Packet> packets_;
  std::vector<std::unique_ptr<Buffer>> spare_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s DEVICE ROUND_TRIP_MILLISECONDS\n", argv[0]);
    return 2;
  }
  const int device = make_device(argv[1]);
  std::puts("ready");
  std::fflush(stdout);
  DelayLine(device, std::chrono::microseconds(500 * std::strtol(argv[2], nullptr, 10))).run();
}
