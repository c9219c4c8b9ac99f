// A user of libfarblock, for the cases that need a process of their own: forks, aborts and limits.
//
//     disk_user CASE ADDRESS
#include <farblock/disk.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <thread>

#define CHECK(condition) ((condition) ? void() : give_up(__LINE__, #condition))

namespace {

using namespace farblock;
using namespace std::chrono_literals;

constexpr std::size_t kBlock = 4096;
using Block = std::array<char, kBlock>;

std::atomic<int> warnings{0};

[[noreturn]] void give_up(int line, const std::string& what) {
  std::fprintf(stderr, "disk_user.cpp:%d: %s\n", line, what.c_str());
  _exit(1);
}

template <typename T>
T must(Result<T> result, int line = __builtin_LINE()) {
  if (!result) give_up(line, result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

// Requests wait without limit, so whatever does not fail at once hangs.
Result<Disk> open_disk(const std::string& address, bool writable = true) {
  const auto log = [](LogLevel level, std::string_view line) {
    if (level >= LogLevel::kWarning) ++warnings;
    std::fprintf(stderr, "%s\n", std::string(line).c_str());
  };
  return Disk::open(address,
                    {.writable = writable, .control_timeout = 30s, .io_timeout = 0s, .log = log});
}

Result<> write_block(Disk& disk, std::uint64_t index, char letter) {
  Block block;
  block.fill(letter);
  return disk.write(index * kBlock, std::span(block));
}

bool block_is(Disk& disk, std::uint64_t index, char letter) {
  Block block{};
  must(disk.read(index * kBlock, std::span(block)));
  return std::ranges::count(block, letter) == kBlock;
}

IoCompletion next(Queue& queue) {
  IoCompletion done{};
  CHECK(queue.wait({&done, 1}, 1h) == 1);
  return done;
}

template <typename T>
bool blames_the_fork(const Result<T>& result) {
  return !result && result.error().code == Errc::kDisconnected &&
         result.error().message.find("after fork()") != std::string::npos;
}

/// A disk whose block 0 holds 'a', with a write of 'b' to block 1 in its queue.
struct BusyDisk {
  explicit BusyDisk(const std::string& address) : disk(must(open_disk(address))) {
    must(write_block(disk, 0, 'a'));
    std::fill_n(buffer.data(), kBlock, std::byte{'b'});
    CHECK(queue.write(kBlock, buffer.segment(0, kBlock), 7) == Errc::kOk);
    warnings = 0;  // UCX over TCP gives one at each open.
  }

  void check_in_child() {
    Block block{};
    CHECK(blames_the_fork(disk.read(0, std::span(block))));
    CHECK(blames_the_fork(write_block(disk, 0, 'x')));
    CHECK(blames_the_fork(disk.flush()));
    CHECK(blames_the_fork(disk.write_mark()));
    CHECK(blames_the_fork(disk.allocate(kBlock)));
    CHECK(blames_the_fork(disk.register_memory(std::span(block))));
    CHECK(blames_the_fork(disk.open_queue()));
    CHECK(disk.failure().value_or(Error{}).code == Errc::kDisconnected);
    CHECK(disk.info().size_bytes != 0);
    std::fill_n(buffer.data(), kBlock, std::byte{'x'});
    CHECK(queue.read(0, buffer.segment(0, kBlock), 8) == Errc::kDisconnected);
    CHECK(queue.flush(9) == Errc::kDisconnected);
    queue.submit();
    IoCompletion done = next(queue);
    CHECK(done.tag == 7 && done.status == Errc::kDisconnected);
    CHECK(queue.wait({&done, 1}, 1h) == 0);
    CHECK(!queue.arm());
  }

  void check_in_parent(pid_t child) {
    for (int i = 0; i < 20; ++i) CHECK(block_is(disk, 0, 'a'));
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(next(queue).status == Errc::kOk);
    CHECK(block_is(disk, 0, 'a') && block_is(disk, 1, 'b'));
    must(disk.flush());
    CHECK(warnings == 0);  // No connection was lost.
  }

  Disk disk;
  Buffer buffer = must(disk.allocate(kBlock));
  Queue queue = must(disk.open_queue(4));
};

void both_read(const std::string& address) {
  BusyDisk busy(address);
  if (const pid_t child = fork(); child != 0) return busy.check_in_parent(child);
  busy.check_in_child();
  // A vhost: server has one client, and UCX does not work in a child.
  if (address.starts_with("vhost:") || address.starts_with("ucx:")) return;
  Disk own = must(open_disk(address, false));
  CHECK(block_is(own, 0, 'a'));
}

void child_exits(const std::string& address) {
  BusyDisk busy(address);
  if (const pid_t child = fork(); child != 0) busy.check_in_parent(child);
}

// As after daemon(3). The parent's exit status says nothing, so the child prints how far it got.
void child_goes_on(const std::string& address) {
  BusyDisk busy(address);
  const pid_t parent = getpid();
  if (fork() != 0) _exit(0);
  while (getppid() == parent) std::this_thread::sleep_for(1ms);
  busy.check_in_child();
  // The server may take a moment to see that the parent has gone.
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  Result<Disk> own = open_disk(address);
  while (!own && (own.error().code == Errc::kBusy || own.error().code == Errc::kRefused) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(20ms);
    own = open_disk(address);
  }
  if (own) {
    must(write_block(*own, 2, 'c'));
    CHECK(block_is(*own, 0, 'a') && block_is(*own, 2, 'c'));
  }
  std::puts(own ? "the child has its own disk" : own.error().message.c_str());
}

void drop_registered_memory(const std::string& address) {
  Disk disk = must(open_disk(address));
  Queue queue = must(disk.open_queue());
  const int fd = memfd_create("memory", MFD_CLOEXEC);
  CHECK(ftruncate(fd, kBlock) == 0);
  void* const memory = mmap(nullptr, kBlock, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  const Buffer buffer = must(disk.register_memory({static_cast<std::byte*>(memory), kBlock}, fd));
  CHECK(queue.write(0, buffer.segment(0, kBlock), 0) == Errc::kOk);
}

// NOLINTBEGIN(bugprone-use-after-move): that is the mistake.
void use_moved_disk(const std::string& address) {
  Disk disk = must(open_disk(address));
  const Disk taken = std::move(disk);
  must(disk.flush());
}

void use_moved_queue(const std::string& address) {
  Queue queue = must(must(open_disk(address)).open_queue());
  const Queue taken = std::move(queue);
  CHECK(queue.flush(0) == Errc::kOk);
}
// NOLINTEND(bugprone-use-after-move)

void share_a_queue(const std::string& address) {
  Queue queue = must(must(open_disk(address)).open_queue());
  // Nothing completes, so whichever comes second finds the other in its call.
  const auto wait = [&] {
    for (IoCompletion done{};;) queue.wait({&done, 1}, 1s);
  };
  const std::jthread other(wait);
  wait();
}

rlim_t limit_descriptors(rlim_t count) {
  rlimit limit{};
  CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  const rlim_t before = std::exchange(limit.rlim_cur, count);
  CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  return before;
}

Result<Disk> open_and_read(const std::string& address) {
  Result<Disk> disk = open_disk(address, false);
  if (!disk) return disk;
  Block block{};
  if (const auto done = disk->read(0, std::span(block)); !done) return tl::unexpected(done.error());
  return disk;
}

void open_200_disks(const std::string& address) {
  limit_descriptors(512);
  std::vector<Disk> disks;
  while (disks.size() < 200) {
    Result<Disk> disk = open_and_read(address);
    if (!disk) {
      std::puts(disk.error().message.c_str());
      break;
    }
    disks.push_back(std::move(*disk));
  }
  for (Disk& disk : disks) CHECK(block_is(disk, 0, 0));
}

long entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// A thread that was started for a delay, or that has been joined, takes a moment to go.
void await_threads(long count) {
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (entries_in("/proc/self/task") != count) {
    CHECK(std::chrono::steady_clock::now() < deadline);
    std::this_thread::sleep_for(1ms);
  }
}

// Prints how many descriptors 200 disks add, and how many more when each has a queue.
void count_200_disks(const std::string& address) {
  const long threads = entries_in("/proc/self/task");
  const long descriptors = entries_in("/proc/self/fd");
  std::vector<Disk> disks;
  while (disks.size() < 200) disks.push_back(must(open_disk(address, false)));
  const long opened = entries_in("/proc/self/fd");
  for (Disk& disk : disks) CHECK(block_is(disk, 0, 0));
  std::printf("%ld %ld\n", opened - descriptors, entries_in("/proc/self/fd") - opened);
  await_threads(threads + 2);
  disks.erase(disks.begin() + 1, disks.end());
  CHECK(entries_in("/proc/self/fd") < descriptors + 12);
  disks.clear();
  CHECK(entries_in("/proc/self/fd") == descriptors);
  await_threads(threads);
}

// The other threads keep taking the library's locks, and starting and ending its threads.
void fork_among_opens(const std::string& address) {
  must(open_and_read(address));  // Loads what is loaded once.
  const auto churn = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) must(open_disk(address, false));
  };
  const std::array others{std::jthread(churn), std::jthread(churn)};
  for (int i = 0; i < 40; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      must(open_and_read(address));
      _exit(0);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
}

// Runs out of descriptors at each step of an open and a first read in turn.
void raise_the_limit(const std::string& address) {
  must(open_and_read(address));  // Loads what is loaded once.
  for (rlim_t limit = 3;; ++limit) {
    const rlim_t before = limit_descriptors(limit);
    const Result<Disk> disk = open_and_read(address);
    limit_descriptors(before);
    if (disk) return;
    std::puts(disk.error().message.c_str());
    std::fflush(stdout);
    CHECK(limit < 200);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(const std::string&)> cases{
      {"both-read", both_read},
      {"child-exits", child_exits},
      {"child-goes-on", child_goes_on},
      {"drop-registered-memory", drop_registered_memory},
      {"use-moved-disk", use_moved_disk},
      {"use-moved-queue", use_moved_queue},
      {"share-a-queue", share_a_queue},
      {"open-200-disks", open_200_disks},
      {"count-200-disks", count_200_disks},
      {"fork-among-opens", fork_among_opens},
      {"raise-the-limit", raise_the_limit}};
  CHECK(argc == 3 && cases.contains(argv[1]));
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  cases.at(argv[1])(argv[2]);
}
