// Many clients in one process. Each attaches, keeps a queue full for a while, and then stays idle
// until the process is ended. At each SIGUSR1, every client reads once more.
//
// bench_crowd TARGET VOLUMES read|write DEPTH [KEY_FILE]: a client for each of TARGET/v0, /v1, …
#include <sys/resource.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "must.h"
#include "os/clock.h"
#include "os/error.h"

namespace {

using namespace farblock;
using namespace farblock::bench;

constexpr std::uint32_t kIoBytes = 4096;
constexpr int kRounds = 8;
constexpr auto kMaxWait = std::chrono::seconds(60);

struct Client {
  Client(Disk opened, std::uint32_t queue_depth)
      : depth(queue_depth),
        disk(std::move(opened)),
        buffer(must(disk.allocate(std::size_t{depth} * kIoBytes))),
        queue(must(disk.open_queue(depth))) {}

  void fill_queue(bool writes) {
    for (std::uint64_t i = 0; i < depth; ++i) {
      const Segment segment = buffer.segment(i * kIoBytes, kIoBytes);
      const Errc started =
          writes ? queue.write(i * kIoBytes, segment, i) : queue.read(i * kIoBytes, segment, i);
      if (started != Errc::kOk) die(describe(started));
    }
    queue.submit();
  }

  void empty_queue() {
    std::array<IoCompletion, 128> done;
    for (std::size_t left = depth; left > 0;) {
      const std::size_t count = queue.wait(done, kMaxWait);
      if (count == 0) die("a request hangs");
      for (const IoCompletion& each : std::span(done).first(count)) {
        if (each.status != Errc::kOk) die(describe(each.status));
      }
      left -= count;
    }
  }

  std::uint32_t depth;
  Disk disk;
  Buffer buffer;
  Queue queue;
};

void run_round(std::vector<Client>& clients, bool writes) {
  for (Client& client : clients) client.fill_queue(writes);
  for (Client& client : clients) client.empty_queue();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4) die("usage: bench_crowd TARGET VOLUMES read|write DEPTH [KEY_FILE]");
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  sigset_t again;
  sigemptyset(&again);
  sigaddset(&again, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &again, nullptr);

  DiskOptions options{.writable = words[2] == "write"};
  if (words.size() > 4) options.key = must(Key::load(words[4]));
  const std::size_t count = std::strtoul(words[1].c_str(), nullptr, 10);
  const auto depth = static_cast<std::uint32_t>(std::strtoul(words[3].c_str(), nullptr, 10));
  std::vector<Client> clients;
  clients.reserve(count);
  const TimePoint start = os::now();
  for (std::size_t i = 0; i < count; ++i) {
    clients.emplace_back(must(Disk::open(fmt::format("{}/v{}", words[0], i), options)), depth);
  }
  fmt::print("opened {:.1f} ms\n", 1000 * in_seconds(os::now() - start));
  for (int round = 0; round < kRounds; ++round) {
    run_round(clients, options.writable && round % 2 == 0);
  }
  fmt::print("idle\n");
  std::fflush(stdout);
  for (int number = 0; sigwait(&again, &number) == 0;) {
    run_round(clients, false);
    fmt::print("served\n");
    std::fflush(stdout);
  }
}
