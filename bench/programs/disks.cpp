// Random reads of 4 KiB on many disks from one thread, which `farblock bench` cannot do. Before and
// after the timed run, a short one compares every read with the disk's file.
//
// bench_disks MILLISECONDS DEPTH ADDRESS FILE [ADDRESS FILE]...
#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "floor.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/thread/waiter.h"
#include "tools/hdr_histogram.h"
#include "tools/random.h"

namespace {

using namespace farblock;
using bench::die;
using bench::must;

constexpr std::uint32_t kIoBytes = 4096;
constexpr auto kCheckFor = std::chrono::milliseconds(50);
constexpr auto kMaxWait = std::chrono::seconds(60);

struct Read {
  std::uint64_t offset_bytes = 0;
  TimePoint started;
};

struct Client {
  Client(const std::string& address, const std::string& path, std::uint32_t depth)
      : disk(must(Disk::open(address))),
        buffer(must(disk.allocate(std::size_t{depth} * kIoBytes))),
        queue(must(disk.open_queue(depth))),
        blocks(disk.info().size_bytes / kIoBytes),
        file(open(path.c_str(), O_RDONLY | O_CLOEXEC)),
        reads(depth) {}

  [[nodiscard]] bool matches_file(std::uint64_t tag) const {
    std::array<std::byte, kIoBytes> expected{};
    const auto offset = static_cast<off_t>(reads[tag].offset_bytes);
    return pread(file.get(), expected.data(), kIoBytes, offset) == kIoBytes &&
           std::memcmp(expected.data(), buffer.data() + tag * kIoBytes, kIoBytes) == 0;
  }

  Disk disk;
  Buffer buffer;
  Queue queue;
  std::uint64_t blocks;
  os::Fd file;
  std::vector<Read> reads;  // By tag.
};

// Keeps every queue full for a while, and waits as `farblock bench` does.
class Run {
 public:
  Run(std::vector<Client>& clients, Duration length, bool checks)
      : clients_(clients), checks_(checks), end_(now_ + length) {
    for (Client& client : clients_) {
      if (!epoll_.add(client.queue.fd(), EPOLLIN, nullptr)) die("cannot watch a queue");
      for (std::uint64_t tag = 0; tag < client.reads.size(); ++tag) start(client, tag);
      client.queue.submit();
    }
    const auto poll = [this] { return poll_all(); };
    const auto sleep = [this](Duration /*left*/) { sleep_on_all(); };
    while (in_flight_ != 0) {
      if (poll() || waiter_.wait(os::Awaited::kAnswer, kMaxWait, poll, sleep)) continue;
      die("a request hangs");
    }
  }

  tools::HdrHistogram latencies;

 private:
  void start(Client& client, std::uint64_t tag) {
    client.reads[tag] = {random_.below(client.blocks) * kIoBytes, now_};
    const Errc status = client.queue.read(client.reads[tag].offset_bytes,
                                          client.buffer.segment(tag * kIoBytes, kIoBytes), tag);
    if (status != Errc::kOk) die(std::string(describe(status)));
    ++in_flight_;
  }

  bool poll_all() {
    std::size_t total = 0;
    for (Client& client : clients_) {
      const std::size_t count = client.queue.poll(done_);
      if (count == 0) continue;
      now_ = os::now();
      for (const auto [tag, status] : std::span(done_).first(count)) {
        if (status != Errc::kOk) die(std::string(describe(status)));
        if (checks_ && !client.matches_file(tag)) die("a read returned wrong data");
        latencies.record(now_ - client.reads[tag].started);
        if (now_ < end_) start(client, tag);
      }
      client.queue.submit();
      total += count;
    }
    in_flight_ -= total;
    waiter_.count_requests(total);
    return total != 0;
  }

  void sleep_on_all() {
    for (Client& client : clients_) {
      if (!client.queue.arm()) return;
    }
    os::wait_readable(epoll_.fd(), std::chrono::seconds(1));
  }

  std::vector<Client>& clients_;
  const bool checks_;
  TimePoint now_ = os::now();
  const TimePoint end_;
  os::Epoll epoll_ = must(os::Epoll::create());
  os::Waiter waiter_;
  tools::Random random_{static_cast<std::uint64_t>(now_.time_since_epoch().count())};
  std::array<IoCompletion, 128> done_{};
  std::size_t in_flight_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4 || words.size() % 2 != 0) {
    die("usage: bench_disks MILLISECONDS DEPTH ADDRESS FILE [ADDRESS FILE]...");
  }
  const std::chrono::milliseconds length(std::strtoul(words[0].c_str(), nullptr, 10));
  const auto depth = static_cast<std::uint32_t>(std::strtoul(words[1].c_str(), nullptr, 10));
  std::vector<Client> clients;
  for (std::size_t i = 2; i < words.size(); i += 2) {
    clients.emplace_back(words[i], words[i + 1], depth);
  }
  const Run warm_up(clients, kCheckFor, true);
  // These lines mark the timed run, so that the caller can count processor time for it alone.
  fmt::print("running\n");
  std::fflush(stdout);
  const TimePoint start = os::now();
  const Run timed(clients, length, false);
  fmt::print("{{\"operations\": {}, \"seconds\": {}, \"p99_us\": {}}}\n", timed.latencies.count(),
             in_seconds(os::now() - start), 1e6 * in_seconds(timed.latencies.percentile(0.99)));
  std::fflush(stdout);
  const Run checked(clients, kCheckFor, true);
}
