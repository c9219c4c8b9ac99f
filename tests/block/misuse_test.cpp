// Ordinary mistakes with buffers and handles, none of which may give wrong data. Those that end the
// process are in tests/e2e/test_disk_library.py.
#include <algorithm>
#include <thread>

#include "bridge/bridge.h"
#include "os/memory/mapping.h"
#include "rig.h"

namespace farblock::test {
namespace {

std::vector<std::string> with_vhost(std::vector<std::string> addresses) {
  addresses.emplace_back("vhost");
  return addresses;
}

class Misuse : public OnEachTransport {
 protected:
  void SetUp() override {
    serve_faulty(on_vhost() ? listen_addresses().front() : GetParam());
    disk_address = address();
    if (!on_vhost()) return;
    const std::string socket = scratch.path("v.sock");
    bridge_ =
        must(bridge::Bridge::start({.disks = {{socket, {address()}}}, .control_timeout = 20s}));
    disk_address = "vhost:" + socket;
  }

  static bool on_vhost() { return GetParam() == "vhost"; }
  Disk open_disk() { return must(Disk::open(disk_address, options())); }

  std::string disk_address;
  const Data data = random_bytes(kBlock, 1);

 private:
  std::unique_ptr<bridge::Bridge> bridge_;
};

INSTANTIATE_TEST_SUITE_P(, Misuse, ::testing::ValuesIn(with_vhost(listen_addresses())),
                         [](const auto& each) { return scheme_of(each.param); });

bool holds(const Buffer& buffer, const Data& data) {
  return std::equal(data.begin(), data.end(), buffer.data());
}

TEST_P(Misuse, a_write_from_a_buffer_that_is_then_destroyed_stores_its_bytes) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(2));
  const Buffer bystander = buffer_with(disk, data);
  for (const std::uint32_t size : {kBlock, 64 * kBlock}) {  // In the request, and fetched.
    const Data content = random_bytes(size, size);
    {
      const Buffer buffer = buffer_with(disk, content);
      ASSERT_OK(queue.write(0, buffer.segment(0, size), 0));
    }
    const Buffer other = buffer_with(disk, Data(size, std::byte{0xee}));
    ASSERT_OK(queue.write(kMiB, bystander.segment(0, kBlock), 1));
    EXPECT_OK(next(queue).status);
    EXPECT_OK(next(queue).status);
    EXPECT_TRUE(read(disk, 0, size) == content);
  }
  EXPECT_EQ(client_log.lines_with("lost").size(), 0U);
}

TEST_P(Misuse, a_destroyed_buffer_is_kept_for_a_list_that_is_replayed) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(1));
  const Buffer front = buffer_with(disk, data);
  stop_target();
  {
    const Buffer back = buffer_with(disk, data);
    ASSERT_OK(queue.write(0, {front.segment(0, 100), back.segment(100, kBlock - 100)}, 0));
    queue.submit();
  }
  const Buffer other = buffer_with(disk, Data(kBlock));
  serve_again("file");
  EXPECT_OK(next(queue).status);
  EXPECT_TRUE(read(disk, 0) == data);
}

TEST_P(Misuse, a_read_that_outlives_its_buffer_touches_no_other_and_keeps_no_claim) {
  {
    Disk disk = open_disk();
    Queue queue = must(disk.open_queue(1));
    std::optional<Buffer> buffer = must(disk.allocate(kBlock));
    faulty->stall(1);
    ASSERT_OK(queue.read(0, buffer->segment(0, kBlock), 0));
    ASSERT_TRUE(poll_until(queue, [&] { return faulty->stalled() == 1; }));
    std::jthread([&] { buffer.reset(); }).join();
    // A bridge takes new memory only when no request is under way.
    if (on_vhost()) faulty->resume();
    const Buffer other = buffer_with(disk, data);
    faulty->resume();
    EXPECT_OK(next(queue).status);
    EXPECT_TRUE(holds(other, data));
  }
  EXPECT_TRUE(eventually([&] { return Disk::open(address(), options()).has_value(); }));
}

TEST_P(Misuse, a_segment_of_a_buffer_that_is_gone_is_refused) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(1));
  for (int round = 0; round < 4; ++round) {
    const Segment stale = must(disk.allocate(kBlock)).segment(0, kBlock);
    Buffer other = buffer_with(disk, data);
    const Segment fresh = other.segment(0, kBlock);
    EXPECT_EQ(queue.read(0, stale, 0), Errc::kInvalidArgument);
    EXPECT_EQ(queue.write(0, {fresh, stale}, 0), Errc::kInvalidArgument);
    EXPECT_TRUE(holds(other, data));
    ASSERT_OK(other.release());
    EXPECT_EQ(queue.read(0, fresh, 0), Errc::kInvalidArgument);
  }
}

TEST_P(Misuse, a_buffer_in_use_is_not_released_and_stays_whole) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(1));
  Buffer buffer = buffer_with(disk, data);
  ASSERT_OK(queue.write(0, buffer.segment(0, kBlock), 0));
  EXPECT_TRUE(failed_with(buffer.release(), Errc::kBusy, "take its completion"));
  EXPECT_OK(next(queue).status);
  ASSERT_OK(queue.write(kBlock, buffer.segment(0, kBlock), 0));
  EXPECT_OK(next(queue).status);
  EXPECT_OK(buffer.release());
  EXPECT_TRUE(read(disk, kBlock) == data);
}

TEST_P(Misuse, a_buffer_that_was_moved_from_is_empty_and_its_segments_follow_the_memory) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(1));
  Buffer buffer = buffer_with(disk, data);
  const Segment earlier = buffer.segment(0, kBlock);
  const Buffer taken = std::move(buffer);
  // NOLINTBEGIN(bugprone-use-after-move)
  EXPECT_EQ(buffer.data(), nullptr);
  EXPECT_EQ(buffer.size_bytes(), 0U);
  EXPECT_EQ(queue.write(0, buffer.segment(0, kBlock), 0), Errc::kInvalidArgument);
  // NOLINTEND(bugprone-use-after-move)
  ASSERT_OK(queue.write(0, Segment{earlier.memory, 0, kBlock}, 0));
  EXPECT_OK(next(queue).status);
  EXPECT_TRUE(read(disk, 0) == data);
}

TEST_P(Misuse, a_length_over_32_bits_is_not_cut_short) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(1));
  const Buffer buffer = buffer_with(disk, data);
  const std::uint64_t length = (std::uint64_t{1} << 32) + kBlock;
  EXPECT_EQ(queue.write(0, buffer.segment(0, length), 0), Errc::kInvalidArgument);
  ASSERT_OK(disk.write(0, data));
  ASSERT_OK(queue.write_zeroes(0, length, 0));
  EXPECT_EQ(next(queue).status, Errc::kOutOfRange);
  EXPECT_TRUE(read(disk, 0) == data);
  EXPECT_TRUE(failed_with(disk.allocate(SIZE_MAX), Errc::kInvalidArgument));
}

TEST_P(Misuse, a_queue_goes_on_without_its_disk_and_on_another_thread) {
  std::optional<Disk> disk = open_disk();
  const Buffer out = buffer_with(*disk, data);
  const Buffer in = must(disk->allocate(kBlock));
  Queue queue = must(disk->open_queue(1));
  ASSERT_OK(queue.write(0, out.segment(0, kBlock), 0));
  disk.reset();
  std::jthread([&] {
    EXPECT_OK(next(queue).status);
    EXPECT_OK(queue.read(0, in.segment(0, kBlock), 0));
  }).join();
  EXPECT_OK(next(queue).status);
  EXPECT_TRUE(holds(in, data));
}

// On `ucx` a release polls the other thread's queues, also one that is being closed.
TEST_P(Misuse, queues_are_closed_while_another_thread_releases_buffers) {
  Disk disk = open_disk();
  const Buffer buffer = buffer_with(disk, data);
  const std::jthread releaser([&](const std::stop_token& stop) {
    Queue queue = must(disk.open_queue(1));
    while (!stop.stop_requested()) {
      Buffer used = must(disk.allocate(kBlock));
      EXPECT_OK(queue.read(kMiB, used.segment(0, kBlock), 0));
      EXPECT_OK(next(queue).status);
      EXPECT_OK(used.release());
    }
  });
  for (std::uint64_t round = 0; round < 10; ++round) {
    {
      Queue queue = must(disk.open_queue(2));
      ASSERT_OK(queue.write(round * kBlock, buffer.segment(0, kBlock), 0));
      ASSERT_OK(queue.flush(1));
    }
    EXPECT_TRUE(read(disk, round * kBlock) == data);
  }
}

TEST_P(Misuse, memory_that_is_not_its_files_is_refused_or_gives_right_data) {
  Disk disk = open_disk();
  Queue queue = must(disk.open_queue(1));
  constexpr std::size_t kBytes = 64 * kKiB;
  const os::Fd file = must(os::create_sealed_memory("test", 2 * kBytes));
  const os::Mapping shared =
      must(os::Mapping::of_file(file.get(), kBytes, kBytes, os::Protection::kReadWrite));
  const os::Mapping anonymous = must(os::Mapping::anonymous(kBytes));
  struct Case {
    std::span<std::byte> memory;
    std::uint64_t fd_offset_bytes;
    std::string mistake;
  };
  for (const auto& [memory, fd_offset_bytes, mistake] :
       {Case{shared.bytes(), kBytes, ""}, Case{shared.bytes(), 0, "correct fd_offset_bytes"},
        Case{anonymous.bytes(), 0, "MAP_SHARED"}}) {
    const Data content = random_bytes(kBytes, mistake.size());
    std::ranges::copy(content, memory.begin());
    const auto buffer = disk.register_memory(memory, file.get(), fd_offset_bytes);
    if (on_vhost() && !mistake.empty()) {
      EXPECT_TRUE(failed_with(buffer, Errc::kInvalidArgument, mistake));
      continue;
    }
    ASSERT_OK(buffer);
    ASSERT_OK(queue.write(0, buffer->segment(0, kBytes), 0));
    EXPECT_OK(next(queue).status);
    EXPECT_TRUE(read(disk, 0, kBytes) == content) << mistake;
  }
}

using Arguments = OnEachTransport;
ON_EACH_TRANSPORT(Arguments);

TEST_P(Arguments, may_be_braced_lists_and_spans) {
  serve(GetParam(), "ram");
  const std::string one = address();
  std::array addresses{one, one};
  EXPECT_OK(Disk::open({one}));
  EXPECT_OK(Disk::open({one.c_str(), one.c_str()}));
  EXPECT_OK(Disk::open(std::span(addresses)));
  EXPECT_OK(list_volumes({one, one}));
  EXPECT_OK(list_volumes(std::span(addresses)));
  EXPECT_OK(resize_volume(std::span(addresses), kVolumeBytes));

  Disk disk = must(Disk::open({one, one}, options()));
  std::vector<char> text(kBlock, 'a');
  std::fill_n(text.begin(), kBlock / 2, 'b');
  ASSERT_OK(disk.write(0, std::span(text)));
  const Buffer buffer = must(disk.register_memory(std::span(text)));
  std::array halves{buffer.segment(0, kBlock / 2), buffer.segment(kBlock / 2, kBlock / 2)};
  Queue queue = must(disk.open_queue(1));
  ASSERT_OK(queue.read(0, {halves[1], halves[0]}, 0));
  ASSERT_OK(next(queue).status);
  ASSERT_OK(queue.write(0, std::span(halves), 0));
  ASSERT_OK(next(queue).status);
  std::array<std::uint16_t, kBlock / 2> words{};
  ASSERT_OK(disk.read(0, std::span(words)));
  EXPECT_EQ(words.front(), 0x6161);
  EXPECT_EQ(words.back(), 0x6262);
}

}  // namespace
}  // namespace farblock::test
