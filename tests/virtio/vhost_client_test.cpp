// The library's vhost: side, against a server that is not ours: qemu-storage-daemon.
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "farblock/disk.h"
#include "os/error.h"
#include "os/mapping.h"
#include "os/units.h"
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

  void TearDown() override {
    if (server_ == 0) return;
    kill(server_, SIGKILL);
    waitpid(server_, nullptr, 0);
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

TEST_F(VhostClient, a_killed_server_fails_the_requests) {
  Disk disk = open();
  const Buffer buffer = must(disk.allocate(4096));
  Queue queue = must(disk.open_queue(4));
  pause_server();
  ASSERT_OK(queue.read(0, buffer.segment(0, 4096), 1));
  queue.submit();
  kill(server_, SIGKILL);
  EXPECT_EQ(next(queue).status, Errc::kDisconnected);
  EXPECT_TRUE(failed_with(disk.flush(), Errc::kDisconnected, "closed the connection"));
}

TEST_F(VhostClient, a_paused_server_times_out_and_cannot_touch_the_buffer_later) {
  Disk disk = open(1s);
  const Buffer buffer = must(disk.allocate(8192));
  Queue queue = must(disk.open_queue(4));
  std::fill_n(buffer.data(), 8192, std::byte{0x5a});
  pause_server();
  ASSERT_OK(queue.read(0, buffer.segment(0, 4096), 1));
  ASSERT_OK(queue.write(kMiB, buffer.segment(4096, 4096), 2));
  EXPECT_EQ(next(queue).status, Errc::kTimedOut);
  EXPECT_EQ(next(queue).status, Errc::kTimedOut);
  std::fill_n(buffer.data() + 4096, 4096, std::byte{0x11});
  kill(server_, SIGCONT);
  ASSERT_TRUE(test::eventually([&] { return image(kMiB, 1)[0] != std::byte{0}; }));
  std::this_thread::sleep_for(100ms);
  EXPECT_EQ(image(kMiB, 1)[0], std::byte{0x5a});
  EXPECT_EQ(std::count(buffer.data(), buffer.data() + 4096, std::byte{0x5a}), 4096);
}

}  // namespace
}  // namespace farblock
