// The floor under a bridge at depth 1: three threads pass a number from a client through a relay to
// a server and back, with no protocol and no data. Each sleeps on an eventfd, and is signalled only
// if it sleeps. `sleep`: at once. `poll`: after polling. `pinned`: the client and the relay share a
// core, and so poll only for the server, which has the other; otherwise no thread is pinned.
// `tcp`: as `sleep`, but the relay and the server block on a TCP socket, and data comes back.
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <atomic>
#include <thread>
#include <vector>

#include "floor.h"
#include "os/thread/waiter.h"

namespace farblock::bench {
namespace {

constexpr std::uint64_t kStop = UINT64_MAX;

// Numbers, from one thread to another.
class alignas(kFalseSharingBytes) Hop {
 public:
  explicit Hop(bool polls) : window_(polls ? os::PollPolicy::kContendedWindow : Duration()) {}

  void send(std::uint64_t number) {
    number_ = number;
    if (asleep_ && asleep_.exchange(false)) eventfd_write(doorbell_.get(), 1);
  }

  std::uint64_t receive() {
    for (const TimePoint end = os::now() + window_; number_ == seen_ && os::now() < end;) {
      os::relax_cpu();
    }
    while (number_ == seen_) {
      asleep_ = true;
      eventfd_t rings = 0;
      if (number_ == seen_) eventfd_read(doorbell_.get(), &rings);
      asleep_ = false;
    }
    return seen_ = number_;
  }

 private:
  const Duration window_;
  const os::Fd doorbell_{eventfd(0, 0)};
  std::atomic<std::uint64_t> number_ = 0;
  std::atomic<bool> asleep_ = false;
  std::uint64_t seen_ = 0;
};

void measure_client(const FloorArguments& arguments, Hop& asked, Hop& answered) {
  prctl(PR_SET_TIMERSLACK, 1);
  measure(arguments.duration, [&, count = std::uint64_t{0}, due = os::now()]() mutable {
    if (arguments.rate != 0) {
      std::this_thread::sleep_until(due += Duration(std::chrono::seconds(1)) /
                                           static_cast<std::int64_t>(arguments.rate));
    }
    asked.send(++count);
    return answered.receive();
  });
  asked.send(kStop);
}

void measure_tcp_relay(const FloorArguments& arguments) {
  const std::array<os::Fd, 2> ends = connect_over_loopback();
  Hop asked(false);
  Hop answered(false);
  const std::jthread server([&, fd = ends[1].get()] {
    const std::vector<std::byte> data(arguments.io_bytes);
    for (std::uint64_t number = 0; recv(fd, &number, sizeof(number), MSG_WAITALL) > 0;) {
      send(fd, data.data(), data.size(), 0);
    }
  });
  const std::jthread relay([&, fd = ends[0].get()] {
    std::vector<std::byte> data(arguments.io_bytes);
    for (std::uint64_t number = 0; (number = asked.receive()) != kStop; answered.send(number)) {
      send(fd, &number, sizeof(number), 0);
      if (recv(fd, data.data(), data.size(), MSG_WAITALL) <= 0) die("the server has gone");
    }
    shutdown(fd, SHUT_WR);
  });
  measure_client(arguments, asked, answered);
}

void measure_relay(const FloorArguments& arguments) {
  const bool pinned = arguments.mode == "pinned";
  const auto place = [&](unsigned cpu) {
    if (pinned) must(os::pin_this_thread(cpu));
  };
  Hop asked(arguments.mode == "poll");
  Hop relayed(arguments.mode != "sleep");
  Hop served(arguments.mode != "sleep");
  Hop answered(arguments.mode == "poll");
  const std::jthread server([&] {
    place(arguments.server_cpu);
    for (std::uint64_t number = 0; number != kStop;) served.send(number = relayed.receive());
  });
  const std::jthread relay([&] {
    place(arguments.client_cpu);
    for (std::uint64_t number = 0; number != kStop;) {
      relayed.send(asked.receive());
      answered.send(number = served.receive());
    }
  });
  place(arguments.client_cpu);
  measure_client(arguments, asked, answered);
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  using namespace farblock::bench;
  const FloorArguments arguments(argc, argv, {"sleep", "poll", "pinned", "tcp"});
  arguments.mode == "tcp" ? measure_tcp_relay(arguments) : measure_relay(arguments);
}
