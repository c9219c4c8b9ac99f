// What the floor programs share: their arguments, their data and their report.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string>
#include <string_view>

#include "must.h"
#include "os/clock.h"
#include "os/error.h"
#include "os/memory/mapping.h"
#include "os/socket/socket.h"
#include "os/thread/thread.h"
#include "tools/hdr_histogram.h"
#include "tools/random.h"

namespace farblock::bench {

struct FloorArguments {
  FloorArguments(int argc, char** argv, std::initializer_list<std::string_view> modes) {
    if (argc != 9 || std::ranges::count(modes, argv[1]) == 0) {
      die(fmt::format(
          "usage: {} {} VOLUME_BYTES IO_BYTES DEPTH MILLISECONDS SERVER_CPU CLIENT_CPU RATE",
          argv[0], fmt::join(modes.begin(), modes.end(), "|")));
    }
    const auto number = [&](int index) { return std::strtoull(argv[index], nullptr, 10); };
    mode = argv[1];
    volume_bytes = number(2);
    io_bytes = number(3);
    depth = number(4);
    duration = std::chrono::milliseconds(number(5));
    server_cpu = number(6);
    client_cpu = number(7);
    rate = number(8);
    if (io_bytes == 0 || io_bytes % 8 != 0 || io_bytes > volume_bytes || depth == 0) {
      die("IO_BYTES must be a multiple of 8 that fits in the volume, and DEPTH above zero");
    }
  }

  std::string mode;
  std::size_t volume_bytes;
  std::size_t io_bytes;
  std::size_t depth;
  Duration duration;
  unsigned server_cpu;
  unsigned client_cpu;
  std::uint64_t rate;  ///< Requests a second, or zero for no limit. Only the relay keeps to it.
};

/// The same kind of memory as a ram volume, with huge pages where the kernel gives them.
inline os::Mapping random_memory(std::size_t size_bytes) {
  os::Mapping memory = must(os::Mapping::anonymous(round_up(size_bytes, 8)));
  tools::Random(size_bytes).fill(memory.bytes());
  return memory;
}

/// The two ends of a TCP connection.
inline std::array<os::Fd, 2> connect_over_loopback() {
  os::IpAddress address = must(os::parse_ip("127.0.0.1", 0));
  socklen_t size = address.size();
  const os::Fd listener(socket(AF_INET, SOCK_STREAM, 0));
  os::Fd client(socket(AF_INET, SOCK_STREAM, 0));
  if (bind(listener.get(), address.get(), size) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address.storage), &size) != 0 ||
      connect(client.get(), address.get(), size) != 0) {
    die("cannot connect over loopback: " + errno_error(errno).message);
  }
  std::array<os::Fd, 2> ends{std::move(client), os::Fd(accept(listener.get(), nullptr, nullptr))};
  const int on = 1;
  for (const os::Fd& end : ends) setsockopt(end.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return ends;
}

inline double cpu_seconds(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

/// Calls `step`, which gives the operations so far, for `duration`; prints the totals as JSON.
/// They include the p99 of `latencies`, if the steps record any there.
template <typename Step>
void measure(Duration duration, Step step, const tools::HdrHistogram* latencies = nullptr) {
  constexpr int kStepsForEachLook = 64;
  const double all_before = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
  const double own_before = cpu_seconds(CLOCK_THREAD_CPUTIME_ID);
  const TimePoint start = os::now();
  std::uint64_t operations = 0;
  while (os::now() - start < duration) {
    for (int i = 0; i < kStepsForEachLook; ++i) operations = step();
  }
  const double own = cpu_seconds(CLOCK_THREAD_CPUTIME_ID) - own_before;
  const double all = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - all_before;
  fmt::print(R"({{"operations": {}, "seconds": {}, "cpu_seconds": {}, "server_cpu_seconds": {})",
             operations, in_seconds(os::now() - start), all, all - own);
  if (latencies != nullptr)
    fmt::print(R"(, "p99_us": {})", in_seconds(latencies->percentile(0.99)) * 1e6);
  fmt::print("}}\n");
}

}  // namespace farblock::bench
