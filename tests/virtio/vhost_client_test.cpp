// The library's vhost: side, against a server that is not ours: qemu-storage-daemon.
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "farblock/disk.h"
#include "os/error.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"
#include "support/testing.h"

namespace farblock {
namespace {

using namespace std::chrono_literals;
using test::failed_with;
using test::must;

constexpr std::uint64_t kImageBytes = 64 * kMiB;

class VhostClient : public ::testing::Test {
 protected:
  void SetUp() override {
    std::ofstream(scratch_.path("image")).close();
    std::filesystem::resize_file(scratch_.path("image"), kImageBytes);
    start_server();
  }

  void start_server() {
    std::filesystem::remove(scratch_.path("pid"));
    const auto exported = [&](const char* name, const char* options) {
      return fmt::format(
          "--export=type=vhost-user-blk,id={},node-name=f,addr.type=unix,addr.path={},{}", name,
          scratch_.path(name), options);
    };
    std::vector<std::string> words{
        "qemu-storage-daemon",
        "--blockdev=driver=file,node-name=f,discard=unmap,filename=" + scratch_.path("image"),
        exported("rw", "writable=on,num-queues=2"),
        exported("ro", "writable=off,logical-block-size=4096"),
        "--pidfile=" + scratch_.path("pid")};
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    if (posix_spawnp(&server_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) {
      server_ = 0;
      SKIP_REQUIRED("qemu-storage-daemon is not installed");
    }
    ASSERT_TRUE(test::eventually([&] { return std::filesystem::exists(scratch_.path("pid")); }));
  }

  void TearDown() override { kill_server(); }

  void kill_server() {
    if (server_ == 0) return;
    kill(server_, SIGKILL);
    waitpid(std::exchange(server_, 0), nullptr, 0);
  }

  Disk open(std::chrono::milliseconds io_timeout = 60s) {
    return must(Disk::open("vhost:" + scratch_.path("rw"),
                           {.writable = true, .control_timeout = 60s, .io_timeout = io_timeout}));
  }

  void pause_server() const {
    kill(server_, SIGSTOP);
    waitpid(server_, nullptr, WUNTRACED);
  }

  std::vector<std::byte> image(std::uint64_t offset_bytes, std::size_t size_bytes) {
    std::vector<std::byte> bytes(size_bytes);
    std::ifstream(scratch_.path("image"))
        .seekg(offset_bytes)
        .read(reinterpret_cast<char*>(bytes.data()), size_bytes);
    return bytes;
  }

  static IoCompletion next(Queue& queue) {
    IoCompletion completion{};
    EXPECT_EQ(queue.wait({&completion, 1}, 60s), 1U);
    return completion;
  }

  test::Scratch scratch_;
  pid_t server_ = 0;
};

TEST_F(VhostClient, describes_the_device_and_will_not_write_to_a_read_only_one) {
  const std::string address = "vhost:" + scratch_.path("ro");
  const DiskInfo info = must(Disk::open(address)).info();
  EXPECT_EQ(info.size_bytes, kImageBytes);
  EXPECT_EQ(info.block_size_bytes, 4096U);
  EXPECT_TRUE(info.read_only);
  EXPECT_FALSE(info.in_ram);
  EXPECT_EQ(info.transport, "vhost");
  EXPECT_TRUE(failed_with(Disk::open(address, {.writable = true}), Errc::kReadOnly));
  EXPECT_TRUE(failed_with(Disk::open("vhost:" + scratch_.path("none")), Errc::kRefused, "none"));
}

TEST_F(VhostClient, writes_reach_the_image_and_read_back) {
  Disk disk = open();
  const auto data = test::random_bytes(5 * kMiB + 512, 1);
  ASSERT_OK(disk.write(1536, data, {.force_unit_access = true}));
  ASSERT_OK(disk.flush());
  EXPECT_TRUE(image(1536, data.size()) == data);
  std::vector<std::byte> back(data.size());
  ASSERT_OK(disk.read(1536, back));
  EXPECT_TRUE(back == data);
  EXPECT_TRUE(failed_with(disk.read(kImageBytes - 512, back), Errc::kOutOfRange));
}

TEST_F(VhostClient, zeroes_more_than_the_device_takes_at_once) {
  Disk disk = open();
  const auto data = test::random_bytes(1024, 2);
  ASSERT_OK(disk.write(0, data));
  ASSERT_OK(disk.write(40 * kMiB, data));
  ASSERT_OK(disk.write_zeroes(512, 40 * kMiB, {.unmap = true}));
  const std::vector<std::byte> zeros(512);
  EXPECT_TRUE(image(0, 512) == std::vector(data.begin(), data.begin() + 512));
  EXPECT_TRUE(image(512, 512) == zeros);
  EXPECT_TRUE(image(40 * kMiB, 512) == zeros);
  EXPECT_TRUE(image(40 * kMiB + 512, 512) == std::vector(data.begin() + 512, data.end()));
  EXPECT_OK(disk.discard(0, kImageBytes));
}

TEST_F(VhostClient, queues_push_back_gather_and_can_be_opened_again) {
  Disk disk = open();
  const os::Fd file = must(os::create_sealed_memory("test", 8192));
  const os::Mapping own =
      must(os::Mapping::of_file(file.get(), 4096, 4096, os::Protection::kReadWrite));
  const auto data = test::random_bytes(4096, 3);
  std::copy(data.begin(), data.end(), own.data());
  EXPECT_TRUE(failed_with(disk.register_memory(own.bytes()), Errc::kUnsupported, "allocate"));
  const Buffer buffer = must(disk.register_memory(own.bytes(), file.get(), 4096));

  const Queue other = must(disk.open_queue(1));
  for (std::uint64_t round = 0; round < 3; ++round) {
    Queue queue = must(disk.open_queue(2));
    EXPECT_TRUE(failed_with(disk.open_queue(1), Errc::kNoResources, "2 queues"));
    const std::array pieces{buffer.segment(0, 7), buffer.segment(7, 0), buffer.segment(7, 4089)};
    ASSERT_OK(queue.write(round * 4096, pieces, 10));
    ASSERT_OK(queue.flush(20));
    EXPECT_EQ(queue.flush(30), Errc::kQueueFull);
    const IoCompletion first = next(queue);
    const IoCompletion second = next(queue);
    EXPECT_EQ(first.tag + second.tag, 30U);
    EXPECT_OK(first.status);
    EXPECT_OK(second.status);
    EXPECT_TRUE(image(round * 4096, 4096) == data);
  }
}

TEST_F(VhostClient, a_restarted_server_gets_the_requests_again_and_the_flush_stays_honest) {
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(8192));
  Queue queue = must(disk.open_queue(4));
  for (std::uint64_t round = 0; round < 3; ++round) {
    const auto data = test::random_bytes(4096, round);
    const bool flushed = round != 1;
    ASSERT_OK(disk.write(0, data, {.force_unit_access = flushed}));
    std::copy(data.begin(), data.end(), buffer.data());
    pause_server();
    ASSERT_OK(queue.write(kMiB, buffer.segment(0, 4096), 1));
    ASSERT_OK(queue.read(0, buffer.segment(4096, 4096), 2));
    queue.submit();
    kill_server();
    start_server();
    EXPECT_OK(next(queue).status);
    EXPECT_OK(next(queue).status);
    EXPECT_TRUE(image(kMiB, 4096) == data);
    EXPECT_TRUE(std::equal(data.begin(), data.end(), buffer.data() + 4096));
    if (!flushed) {
      EXPECT_TRUE(failed_with(disk.flush(), Errc::kDataLost, "since the last flush"));
      EXPECT_FALSE(disk.failure());
    }
    EXPECT_OK(disk.flush());
  }
}

TEST_F(VhostClient, a_loss_is_still_reported_if_the_queue_of_the_failed_flush_was_closed) {
  Disk disk = open();
  ASSERT_OK(disk.write(0, test::random_bytes(512, 1)));
  kill_server();
  start_server();
  std::vector<std::byte> block(512);
  ASSERT_OK(disk.read(0, block));
  ASSERT_OK(must(disk.open_queue(1)).flush(0));
  EXPECT_TRUE(failed_with(disk.flush(), Errc::kDataLost));
  EXPECT_OK(disk.flush());
}

TEST_F(VhostClient, requests_time_out_while_the_server_is_gone_and_work_when_it_is_back) {
  Disk disk = open(500ms);
  std::vector<std::byte> block(512);
  ASSERT_TRUE(test::eventually([&] { return disk.read(0, block).has_value(); }));
  kill_server();
  EXPECT_TRUE(failed_with(disk.write(0, test::random_bytes(512, 1)), Errc::kTimedOut, "has gone"));
  start_server();
  EXPECT_TRUE(test::eventually([&] { return disk.read(0, block).has_value(); }));
  EXPECT_TRUE(block == std::vector<std::byte>(512));
}

TEST_F(VhostClient, a_disk_that_comes_back_smaller_is_not_resumed) {
  Disk disk = open();
  ASSERT_OK(disk.flush());
  kill_server();
  std::filesystem::resize_file(scratch_.path("image"), kImageBytes / 2);
  start_server();
  EXPECT_TRUE(failed_with(disk.write(0, test::random_bytes(512, 1)), Errc::kDataLost, "smaller"));
  EXPECT_TRUE(failed_with(disk.failure().value_or(Error{}), Errc::kDataLost, "smaller"));
  EXPECT_TRUE(image(0, 512) == std::vector<std::byte>(512));
}

TEST_F(VhostClient, a_paused_server_times_out_cannot_touch_the_buffer_later_and_serves_again) {
  Disk disk = open(1s);
  const Buffer buffer = must(disk.allocate(8192));
  Queue queue = must(disk.open_queue(2));
  std::fill_n(buffer.data(), 8192, std::byte{0x5a});
  pause_server();
  ASSERT_OK(queue.read(0, buffer.segment(0, 4096), 1));
  ASSERT_OK(queue.write(kMiB, buffer.segment(4096, 4096), 2));
  EXPECT_EQ(next(queue).status, Errc::kTimedOut);
  EXPECT_EQ(next(queue).status, Errc::kTimedOut);
  std::fill_n(buffer.data() + 4096, 4096, std::byte{0x11});
  // This one is not offered while the earlier write may still land.
  ASSERT_OK(queue.write(2 * kMiB, buffer.segment(4096, 4096), 3));
  EXPECT_EQ(next(queue).status, Errc::kTimedOut);

  kill(server_, SIGCONT);
  ASSERT_TRUE(test::eventually([&] {
    return queue.write(3 * kMiB, buffer.segment(4096, 4096), 4) == Errc::kOk &&
           next(queue).status == Errc::kOk;
  }));
  EXPECT_EQ(image(kMiB, 1)[0], std::byte{0x5a});
  EXPECT_EQ(image(2 * kMiB, 1)[0], std::byte{0});
  EXPECT_EQ(std::count(buffer.data(), buffer.data() + 4096, std::byte{0x5a}), 4096);
  ASSERT_TRUE(test::eventually([&] {
    return queue.read(3 * kMiB, buffer.segment(0, 4096), 5) == Errc::kOk &&
           next(queue).status == Errc::kOk;
  }));
  EXPECT_EQ(std::count(buffer.data(), buffer.data() + 4096, std::byte{0x11}), 4096);
}

TEST_F(VhostClient, a_queue_that_is_closed_during_an_outage_gives_its_ring_back_afterwards) {
  Disk disk = open(1s);
  {
    const Buffer buffer = must(disk.allocate(4096));
    Queue queue = must(disk.open_queue(1));
    std::fill_n(buffer.data(), 4096, std::byte{7});
    pause_server();
    ASSERT_OK(queue.write(0, buffer.segment(0, 4096), 1));
    EXPECT_EQ(next(queue).status, Errc::kTimedOut);
  }
  kill(server_, SIGCONT);
  EXPECT_TRUE(test::eventually([&] {
    const auto first = disk.open_queue(1);
    return first && disk.open_queue(1);
  }));
  EXPECT_EQ(image(0, 1)[0], std::byte{7});
}

}  // namespace
}  // namespace farblock
