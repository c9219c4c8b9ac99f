// The floor under many disks behind a target: a client, a relay and a server, each a process, pass
// reads along with no protocol. The mode names the hop between the last two, and how many queues
// share DEPTH. The relay and the server have as many workers as a daemon would use. No thread
// sleeps or is pinned: each yields when it has found no work.
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

#include "floor.h"
#include "os/fd.h"
#include "os/memory/cache.h"
#include "os/thread/worker_count.h"

namespace farblock::bench {
namespace {

constexpr std::size_t kManyQueues = 64;
constexpr std::size_t kMaxDepth = 128;
constexpr std::size_t kIoBytes = 4096;
// The server answers in parts, so that the others work meanwhile. This many fill a TCP packet.
constexpr std::size_t kBatch = 15;
constexpr std::size_t kPrefetchBytes = 1024;

// Reads end in order, so a hop is only a count of those that have passed it.
struct alignas(kFalseSharingBytes) Hop {
  std::atomic<std::uint64_t> count;
  std::array<std::uint64_t, kMaxDepth> offsets;  // Only towards the server.
};

struct Hops {
  Hop asked, relayed, served, answered;
};

// Memory of the same kind as a file on tmpfs, which children share.
std::span<std::byte> shared_memory(std::size_t size_bytes) {
  void* start =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) die("cannot map memory: " + errno_error(errno).message);
  return {static_cast<std::byte*>(start), size_bytes};
}

// Each process has its own copy, and so its own counts.
struct alignas(kFalseSharingBytes) Queue {
  Queue(std::size_t reads, bool tcp) : depth(reads), data(shared_memory(reads * kIoBytes)) {
    if (tcp) ends = connect_over_loopback();
  }
  [[nodiscard]] int relay_socket() const { return ends[0].get(); }
  [[nodiscard]] int server_socket() const { return ends[1].get(); }

  std::size_t depth;
  std::span<std::byte> data;
  Hops* hops = new (shared_memory(sizeof(Hops)).data()) Hops{};
  std::array<os::Fd, 2> ends;
  std::uint64_t started = 0;
  std::uint64_t ended = 0;
  std::uint64_t received_bytes = 0;
  std::array<TimePoint, kMaxDepth> started_at{};
};

// The parts are of one size.
void send_all(int socket, std::span<iovec> parts) {
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const auto size = static_cast<ssize_t>(parts.size() * parts[0].iov_len);
  if (sendmsg(socket, &message, MSG_NOSIGNAL) != size) {
    die("a send failed: " + errno_error(errno).message);
  }
}

// Like the three that follow, it returns whether there was work.
bool relay_requests(Queue& queue) {
  const std::uint64_t asked = queue.hops->asked.count.load(std::memory_order_acquire);
  if (asked == queue.started) return false;
  std::array<std::uint64_t, kMaxDepth> offsets;
  std::size_t count = 0;
  for (; queue.started != asked; ++queue.started) {
    const std::size_t slot = queue.started % queue.depth;
    (queue.ends[0] ? offsets[count++] : queue.hops->relayed.offsets[slot]) =
        queue.hops->asked.offsets[slot];
  }
  if (count == 0) {
    queue.hops->relayed.count.store(asked, std::memory_order_release);
  } else {
    iovec requests{offsets.data(), count * sizeof(offsets[0])};
    send_all(queue.relay_socket(), {&requests, 1});
  }
  return true;
}

bool relay_answers(Queue& queue) {
  if (queue.ended == queue.started) return false;
  if (queue.ends[0]) {
    const std::span room = queue.data.subspan(queue.received_bytes % queue.data.size());
    const ssize_t size = recv(queue.relay_socket(), room.data(), room.size(), MSG_DONTWAIT);
    if (size <= 0) return false;
    queue.received_bytes += size;
    queue.ended = queue.received_bytes / kIoBytes;
  } else {
    const std::uint64_t served = queue.hops->served.count.load(std::memory_order_acquire);
    if (std::exchange(queue.ended, served) == served) return false;
  }
  queue.hops->answered.count.store(queue.ended, std::memory_order_release);
  return true;
}

bool serve_ring(Queue& queue, Bytes volume) {
  const std::uint64_t end =
      std::min(queue.hops->relayed.count.load(std::memory_order_acquire), queue.ended + kBatch);
  if (end == queue.ended) return false;
  const auto source = [&](std::uint64_t number) {
    return &volume[queue.hops->relayed.offsets[number % queue.depth]];
  };
  for (std::uint64_t number = queue.ended; number != end; ++number) {
    os::prefetch_line(source(number));
  }
  for (; queue.ended != end; ++queue.ended) {
    if (queue.ended + 1 != end) os::prefetch_range(source(queue.ended + 1), kPrefetchBytes);
    // With a constant size the compiler would use a slower copy than the C library's.
    const std::size_t size_bytes = queue.data.size() / queue.depth;
    std::memcpy(&queue.data[queue.ended % queue.depth * kIoBytes], source(queue.ended), size_bytes);
  }
  queue.hops->served.count.store(end, std::memory_order_release);
  return true;
}

bool serve_socket(const Queue& queue, std::span<std::byte> volume) {
  std::array<std::uint64_t, kBatch> offsets;
  const ssize_t size = recv(queue.server_socket(), offsets.data(), sizeof(offsets), MSG_DONTWAIT);
  if (size <= 0) return false;
  if (size % sizeof(offsets[0]) != 0) die("a request came in pieces");
  const std::size_t count = size / sizeof(offsets[0]);
  std::array<iovec, kBatch> parts;
  for (std::size_t i = 0; i < count; ++i) {
    parts[i] = {&volume[offsets[i]], kIoBytes};
    os::prefetch_line(&volume[offsets[i]]);
  }
  send_all(queue.server_socket(), std::span(parts).first(count));
  return true;
}

enum class Role : std::uint8_t { kRelay, kServer };

[[noreturn]] void work(Role role, std::span<Queue> queues, std::span<std::byte> volume) {
  const bool relays = role == Role::kRelay;
  const auto receive = [&](Queue& queue) {
    if (relays) return relay_answers(queue);
    return queue.ends[1] ? serve_socket(queue, volume) : serve_ring(queue, volume);
  };
  // One call finds the ready ones among many sockets.
  const bool uses_epoll = queues.size() > 1 && queues[0].ends[0];
  const os::Epoll epoll = must(os::Epoll::create());
  for (Queue& queue : uses_epoll ? queues : std::span<Queue>()) {
    must(epoll.add(relays ? queue.relay_socket() : queue.server_socket(), EPOLLIN, &queue));
  }
  for (std::array<epoll_event, kManyQueues> events;;) {
    bool worked = false;
    for (Queue& queue : queues) {
      if (relays) worked |= relay_requests(queue);
      if (!uses_epoll) worked |= receive(queue);
    }
    for (const epoll_event& event : uses_epoll ? epoll.wait(events, 0) : std::span<epoll_event>()) {
      worked |= receive(*static_cast<Queue*>(event.data.ptr));
    }
    if (!worked) sched_yield();
  }
}

// The process runs until it is killed, or its parent ends.
pid_t start_process(Role role, std::span<Queue> queues, std::span<std::byte> volume) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) die("cannot start a process: " + errno_error(errno).message);
  if (child != 0) return child;
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) std::_Exit(1);
  if (role == Role::kServer) madvise(volume.data(), volume.size(), MADV_POPULATE_READ);
  for (std::size_t left = std::min(os::worker_count({}), queues.size()); left > 1; --left) {
    const std::size_t share = queues.size() / left;
    std::thread(work, role, queues.first(share), volume).detach();
    queues = queues.subspan(share);
  }
  work(role, queues, volume);
}

// Keeps every queue full for `duration`, and then compares each buffer's last read with the volume.
tools::HdrHistogram read_for(Duration duration, std::span<Queue> queues, Bytes volume) {
  tools::HdrHistogram latencies;
  TimePoint now = os::now();
  tools::Random random(now.time_since_epoch().count());
  const TimePoint end = now + duration;
  const auto fill = [&](Queue& queue) {
    for (; queue.started - queue.ended < queue.depth; ++queue.started) {
      const std::size_t slot = queue.started % queue.depth;
      queue.hops->asked.offsets[slot] = random.below(volume.size() / kIoBytes) * kIoBytes;
      queue.started_at[slot] = now;
    }
    queue.hops->asked.count.store(queue.started, std::memory_order_release);
  };
  std::ranges::for_each(queues, fill);
  while (std::ranges::any_of(queues, [](Queue& queue) { return queue.ended != queue.started; })) {
    const std::uint64_t before = latencies.count();
    for (Queue& queue : queues) {
      const std::uint64_t answered = queue.hops->answered.count.load(std::memory_order_acquire);
      if (answered == queue.ended) continue;
      for (now = os::now(); queue.ended != answered; ++queue.ended) {
        latencies.record(now - queue.started_at[queue.ended % queue.depth]);
      }
      if (now < end) fill(queue);
    }
    if (latencies.count() != before) continue;
    sched_yield();
    if (os::now() > end + std::chrono::seconds(60)) die("a read hangs");
  }
  for (const Queue& queue : queues) {
    for (std::size_t slot = 0; slot < queue.depth; ++slot) {
      const std::byte* expected = &volume[queue.hops->asked.offsets[slot]];
      if (std::memcmp(&queue.data[slot * kIoBytes], expected, kIoBytes) != 0) {
        die("a read returned wrong data");
      }
    }
  }
  return latencies;
}

void run(const FloorArguments& arguments) {
  const std::size_t count = arguments.mode.ends_with("-1") ? 1 : kManyQueues;
  if (arguments.io_bytes != kIoBytes || arguments.depth != kMaxDepth) {
    die(fmt::format("IO_BYTES must be {}, and DEPTH {}", kIoBytes, kMaxDepth));
  }
  const std::span volume = shared_memory(round_up(arguments.volume_bytes, kIoBytes));
  tools::Random(volume.size()).fill(volume);
  std::vector<Queue> queues;
  queues.reserve(count);
  while (queues.size() < count) {
    queues.emplace_back(arguments.depth / count, arguments.mode.starts_with("tcp"));
  }
  const std::array children{start_process(Role::kRelay, queues, volume),
                            start_process(Role::kServer, queues, volume)};
  const auto all_cpu_seconds = [&] {
    double sum = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
    for (const pid_t child : children) {
      if (clockid_t clock{}; clock_getcpuclockid(child, &clock) == 0) sum += cpu_seconds(clock);
    }
    return sum;
  };
  read_for(std::chrono::milliseconds(50), queues, volume);  // To warm up.
  const double cpu_before = all_cpu_seconds();
  const TimePoint start = os::now();
  const tools::HdrHistogram latencies = read_for(arguments.duration, queues, volume);
  fmt::print("{{\"operations\": {}, \"seconds\": {}, \"cpu_seconds\": {}, \"p99_us\": {}}}\n",
             latencies.count(), in_seconds(os::now() - start), all_cpu_seconds() - cpu_before,
             1e6 * in_seconds(latencies.percentile(0.99)));
  for (const pid_t child : children) {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  }
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  farblock::bench::run({argc, argv, {"shm-1", "shm-64", "tcp-1", "tcp-64"}});
}
