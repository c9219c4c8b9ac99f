// Many clients in one process. Each attaches, keeps a queue of depth 128 full for a while, and then
// stays idle until the process is ended.
//
// bench_crowd TARGET VOLUMES read|write [KEY_FILE]: one client for each of TARGET/v0, TARGET/v1, …
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "os/error.h"

namespace {

using namespace farblock;

constexpr std::uint32_t kDepth = 128;
constexpr std::uint32_t kIoBytes = 4096;
constexpr int kRounds = 8;
constexpr auto kMaxWait = std::chrono::seconds(60);

[[noreturn]] void give_up(std::string_view why) {
  fmt::print(stderr, "{}\n", why);
  std::_Exit(1);
}

template <typename T>
T must(Result<T> result) {
  if (!result) give_up(result.error().message);
  return std::move(*result);
}

struct Client {
  explicit Client(Disk opened)
      : disk(std::move(opened)),
        buffer(must(disk.allocate(std::size_t{kDepth} * kIoBytes))),
        queue(must(disk.open_queue(kDepth))) {}

  void fill_queue(bool writes) {
    for (std::uint64_t i = 0; i < kDepth; ++i) {
      const Segment segment = buffer.segment(i * kIoBytes, kIoBytes);
      const Errc started =
          writes ? queue.write(i * kIoBytes, segment, i) : queue.read(i * kIoBytes, segment, i);
      if (started != Errc::kOk) give_up(describe(started));
    }
    queue.submit();
  }

  void empty_queue() {
    std::array<IoCompletion, kDepth> done;
    for (std::size_t left = kDepth; left > 0;) {
      const std::size_t count = queue.wait(done, kMaxWait);
      if (count == 0) give_up("a request hangs");
      for (const IoCompletion& each : std::span(done).first(count)) {
        if (each.status != Errc::kOk) give_up(describe(each.status));
      }
      left -= count;
    }
  }

  Disk disk;
  Buffer buffer;
  Queue queue;
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3) give_up("usage: bench_crowd TARGET VOLUMES read|write [KEY_FILE]");
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  DiskOptions options{.writable = words[2] == "write"};
  if (words.size() > 3) options.key = must(Key::load(words[3]));
  const std::size_t count = std::strtoul(words[1].c_str(), nullptr, 10);
  std::vector<Client> clients;
  clients.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    clients.emplace_back(must(Disk::open(fmt::format("{}/v{}", words[0], i), options)));
  }
  for (int round = 0; round < kRounds; ++round) {
    for (Client& client : clients) client.fill_queue(options.writable && round % 2 == 0);
    for (Client& client : clients) client.empty_queue();
  }
  fmt::print("idle\n");
  std::fflush(stdout);
  pause();
}
