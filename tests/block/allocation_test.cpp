// Counts calls of operator new, on every thread, while I/O runs.
#include <cstdlib>
#include <new>

#include "bridge/bridge.h"
#include "rig.h"
#include "volume/file/file_events.h"
#include "volume/identity/change_stamp.h"

namespace {

std::atomic<std::uint64_t> allocations{0};

void* counted_malloc(std::size_t size_bytes) {
  allocations.fetch_add(1, std::memory_order_relaxed);
  return std::malloc(size_bytes == 0 ? 1 : size_bytes);
}

}  // namespace

void* operator new(std::size_t size_bytes) {
  void* memory = counted_malloc(size_bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(std::size_t size_bytes, const std::nothrow_t& /*tag*/) noexcept {
  return counted_malloc(size_bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size_bytes*/) noexcept { std::free(memory); }

namespace farblock::test {
namespace {

using Allocation = OnEachTransport;
ON_EACH_TRANSPORT(Allocation);

// Reads and writes that are small, large and scattered, and a flush.
void run_mix(Queue& queue, const Buffer& buffer, const std::vector<Segment>& scattered) {
  const std::array small{buffer.segment(0, kBlock)};
  const std::array large{buffer.segment(0, 128 * kKiB)};
  using List = std::span<const Segment>;
  for (const List segments : {List(small), List(large), List(scattered)}) {
    ASSERT_OK(queue.write(0, segments, 0));
    ASSERT_OK(queue.read(kMiB, segments, 0));
  }
  ASSERT_OK(queue.flush(0));
  for (int i = 0; i < 7; ++i) ASSERT_OK(next(queue).status);
}

TEST_P(Allocation, steady_io_allocates_nothing_at_either_end) {
  settings.volumes.push_back({"w", open_volume("file", "w")});
  serve(GetParam(), "ram");
  for (const char* name : {"v", "w"}) {
    Disk disk = must(Disk::open(address(name), options()));
    const Buffer buffer = must(disk.allocate(128 * kKiB));
    const std::vector<Segment> scattered(32, buffer.segment(1, 512));
    Queue queue = must(disk.open_queue(8));
    // Pools grow at first, and a keep-alive may come at any time. What a request allocates would
    // show in every run.
    std::uint64_t fewest = UINT64_MAX;
    for (int run = 0; run < 10 && fewest != 0; ++run) {
      const std::uint64_t before = allocations;
      for (int i = 0; i < 20; ++i) run_mix(queue, buffer, scattered);
      fewest = std::min(fewest, allocations - before);
    }
    EXPECT_EQ(fewest, 0U) << name;
  }
  EXPECT_GT(allocations, 0U);
}

// Only some flushes make a file idle, depending on time, so this calls the steps directly.
TEST(IdleFile, the_steps_between_writing_and_idle_allocate_nothing) {
  const Scratch folder;
  const auto file = must(volume::File::open(
      {.kind = volume::Kind::kFile, .path = folder.path("v.img"), .size_bytes = kMiB}));
  const volume::ChangeDetector detector(file);
  volume::FileEvents events(file.fd());
  events.start();
  // Threads that earlier tests have left may allocate at any time.
  std::uint64_t fewest = UINT64_MAX;
  for (int run = 0; run < 10; ++run) {
    const std::uint64_t before = allocations;
    events.stop();
    events.start();
    const volume::LastWrites sample = detector.sample({0, kBlock});
    fewest = std::min(fewest, allocations - before);
    EXPECT_NE(sample.hash, 0U);
  }
  EXPECT_EQ(fewest, 0U);
}

TEST_P(Allocation, requests_that_keep_failing_in_a_bridge_allocate_nothing_and_are_logged_once) {
  serve_faulty(GetParam());
  Log log;
  const std::string socket = scratch.path("v.sock");
  const auto bridge = must(bridge::Bridge::start(
      {.disks = {{socket, {address()}}}, .control_timeout = 20s, .log = log.callback()}));
  Disk disk = must(Disk::open("vhost:" + socket, options()));
  const Buffer buffer = must(disk.allocate(kBlock));
  Queue queue = must(disk.open_queue(1));
  std::uint64_t fewest = UINT64_MAX;
  std::uint64_t failures = 0;
  for (int run = 0; run < 10 && fewest != 0; ++run) {
    const std::uint64_t before = allocations;
    for (int i = 0; i < 50; ++i, ++failures) {
      faulty->fail_next(Errc::kIo);
      ASSERT_OK(queue.write(0, buffer.segment(0, kBlock), 0));
      ASSERT_EQ(next(queue).status, Errc::kIo);
    }
    fewest = std::min(fewest, allocations - before);
  }
  EXPECT_EQ(fewest, 0U);
  EXPECT_EQ(log.lines_with("failed").size(), 1U);
  const block::IoCounts counts = bridge->status().disks.at(0).io;
  EXPECT_EQ(counts.errors[static_cast<std::size_t>(Errc::kIo)], failures);
}

}  // namespace
}  // namespace farblock::test
