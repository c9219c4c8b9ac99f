// Which ranges of files, devices and RAM are said to hold data.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <filesystem>
#include <random>

#include "block/extent_builder.h"
#include "os/error.h"
#include "os/memory/mapping.h"
#include "rig.h"

namespace farblock::volume {
namespace {

using ExtentList = std::vector<block::Extent>;

// Asks piece by piece, and checks the form of each answer.
ExtentList data_of(Volume& volume, std::size_t max_extents = 3) {
  const std::uint64_t size = volume.size_bytes();
  const std::uint32_t block_bytes = volume.info().block_size_bytes;
  block::ExtentBuilder all({0, size}, block_bytes, SIZE_MAX);
  for (std::uint64_t offset = 0; offset < size;) {
    const auto map = test::must(volume.extents({offset, size - offset}, max_extents));
    if (map.end_bytes <= offset || map.end_bytes > size) throw std::runtime_error("a bad end");
    EXPECT_LE(map.data.size(), max_extents);
    for (const auto& [start, length] : map.data) {
      EXPECT_TRUE(start >= offset && length != 0 && start + length <= map.end_bytes);
      EXPECT_EQ((start | length | map.end_bytes) % block_bytes, 0);
      all.add_data(start, start + length);
      offset = start + length + 1;
    }
    offset = map.end_bytes;
  }
  return all.take().data;
}

// Changes a blank volume of 16 MiB at random, with no flush.
void expect_only_zeros_in_holes(rig::Driver& driver) {
  const std::uint32_t block_bytes = driver.volume().info().block_size_bytes;
  rig::Data content(16 * kMiB);
  std::mt19937 random(1);
  for (int round = 0; round < 60; ++round) {
    const std::uint64_t length = round_up(1 + random() % (96 * kKiB), block_bytes);
    const std::uint64_t offset = round_down(random() % (content.size() - length), block_bytes);
    const rig::Data data = round % 3 == 2 ? rig::Data(length) : test::random_bytes(length, round);
    ASSERT_OK(round % 3 != 2 ? driver.write(offset, data)
                             : driver.run({.operation = block::Op::kWriteZeroes,
                                           .unmap = round % 2 == 0,
                                           .offset_bytes = offset,
                                           .length_bytes = length}));
    std::ranges::copy(data, content.begin() + offset);
    if (round == 30) {
      ASSERT_OK(driver.flush());
    }
  }
  for (const auto& [start, length] : data_of(driver.volume())) {
    std::memset(content.data() + start, 0, length);
  }
  EXPECT_TRUE(content[0] == std::byte{0} &&
              std::memcmp(content.data(), content.data() + 1, content.size() - 1) == 0);
}

// The pieces are as large as the largest pages, so that the answer is exact everywhere.
void expect_exact_extents(const std::string& spec) {
  SCOPED_TRACE(spec);
  rig::Driver driver(test::must(rig::open_text(spec)));
  EXPECT_EQ(data_of(driver.volume()), ExtentList{});
  const rig::Data data(2 * kMiB, std::byte{1});
  for (const std::uint64_t offset : {2, 4, 14}) ASSERT_OK(driver.write(offset * kMiB, data));
  const ExtentList written{{2 * kMiB, 4 * kMiB}, {14 * kMiB, 2 * kMiB}};
  EXPECT_EQ(data_of(driver.volume()), written);
  EXPECT_EQ(test::must(driver.volume().extents({3 * kMiB, kMiB}, 1)),
            (block::ExtentMap{{{3 * kMiB, kMiB}}, 4 * kMiB}));
  ASSERT_OK(driver.flush());
  EXPECT_EQ(data_of(driver.volume(), 1), written);
  EXPECT_NEAR(driver.volume().used_bytes().value_or(0), 6 * kMiB, 64 * kKiB);
  EXPECT_GT(driver.volume().free_bytes().value_or(0), 0);
  for (const block::Extent& extent : written) {
    ASSERT_OK(driver.run({.operation = block::Op::kDiscard,
                          .offset_bytes = extent.offset_bytes,
                          .length_bytes = extent.length_bytes}));
  }
  EXPECT_EQ(data_of(driver.volume()), ExtentList{});
  expect_only_zeros_in_holes(driver);
}

TEST(Extents, are_widened_to_blocks_joined_and_cut) {
  block::ExtentBuilder map({1024, 8192}, 512, 2);
  map.add_data(0, 1025);
  map.add_data(1100, 1200);
  map.add_data(2047, 2049);
  map.add_data(4096, 4097);
  map.add_data(6000, 6001);
  EXPECT_TRUE(map.done());
  map.add_zeros_until(9000);
  EXPECT_EQ(map.take(), (block::ExtentMap{{{1024, 1536}, {4096, 512}}, 5632}));
}

TEST(Extents, of_a_file_follow_writes_and_discards) {
  ASSERT_OK(os::install_bus_guard());
  for (const char* const folder : {rig::kDiskFolder, "/dev/shm"}) {
    for (const char* const options : {"", ",direct,block-size=4096", ",block-size=65536"}) {
      const test::Scratch scratch(folder);
      expect_exact_extents("file:" + scratch.path("image") + ",size=16M" + options);
    }
  }
}

TEST(Extents, of_a_file_on_xfs_and_btrfs_follow_writes_and_discards) {
  const test::Scratch scratch(rig::kDiskFolder);
  const bool ran = rig::with_private_mounts([&] {
    for (const char* const kind : {"xfs", "btrfs"}) {
      const std::string folder = scratch.path(kind);
      rig::shell(
          fmt::format("mkdir {0} && truncate -s 300M {0}.fs && mkfs.{1} -q {0}.fs >/dev/null && "
                      "mount -o loop {0}.fs {0}",
                      folder, kind));
      expect_exact_extents("file:" + folder + "/image,size=16M");
      rig::shell("umount " + folder);
    }
  });
  if (!ran) SKIP_REQUIRED("mounting needs root");
}

TEST(Extents, take_in_a_write_to_preallocated_space_that_is_not_flushed) {
  const test::Scratch scratch(rig::kDiskFolder);
  rig::shell("fallocate -l 16M " + scratch.path("image"));
  rig::Driver driver(test::must(rig::open_text("file:" + scratch.path("image"))));
  expect_only_zeros_in_holes(driver);
}

TEST(Extents, cover_the_last_part_of_a_block_and_a_range_that_was_added) {
  const test::Scratch scratch(rig::kDiskFolder);
  rig::write_file(scratch.path("image"), rig::Data(4097, std::byte{1}));
  const auto volume = test::must(rig::open_text("file:" + scratch.path("image")));
  EXPECT_EQ(data_of(*volume), (ExtentList{{0, 4608}}));
  ASSERT_OK(volume->grow(kGiB));
  EXPECT_EQ(test::must(volume->extents({kGiB - kMiB, kMiB}, 1)), (block::ExtentMap{{}, kGiB}));
}

TEST(Extents, of_a_file_that_was_shortened_are_an_error) {
  const test::Scratch scratch(rig::kDiskFolder);
  rig::write_file(scratch.path("image"), rig::Data(kMiB, std::byte{1}));
  const auto volume = test::must(rig::open_text("file:" + scratch.path("image")));
  std::filesystem::resize_file(scratch.path("image"), 4096);
  EXPECT_TRUE(test::failed_with(volume->extents({0, kMiB}, 8), Errc::kIo, "another process"));
}

TEST(Extents, of_a_device_are_all_of_it) {
  const test::Scratch scratch(rig::kDiskFolder);
  rig::shell("truncate -s 1M " + scratch.path("image"));
  const auto device = rig::LoopDevice::attach(scratch.path("image"));
  if (!device) SKIP_REQUIRED(device.error().message);
  const auto volume = test::must(rig::open_text("file:" + device->path()));
  EXPECT_EQ(data_of(*volume), (ExtentList{{0, kMiB}}));
  EXPECT_FALSE(volume->used_bytes() || volume->free_bytes());
}

void expect_untouched_ram_to_be_holes() {
  for (const char* const options : {"", ",block-size=65536"}) {
    const auto volume = test::must(rig::open_text(std::string("ram:256M") + options));
    EXPECT_EQ(data_of(*volume), ExtentList{});
    const std::span<std::byte> memory = volume->direct_access().memory;
    madvise(memory.data(), memory.size(), MADV_NOHUGEPAGE);
    const std::uint64_t unit =
        std::max<std::uint64_t>(os::page_bytes(), volume->info().block_size_bytes);
    ExtentList written;
    for (std::uint64_t offset = unit; offset < memory.size(); offset += 256 * kKiB) {
      memory[offset + unit - 1] = std::byte{1};
      written.push_back({offset, unit});
    }
    // This swaps the pages out, if the machine has swap space.
    madvise(memory.data(), memory.size() / 2, MADV_PAGEOUT);
    EXPECT_EQ(data_of(*volume, 700), written);
    EXPECT_EQ(volume->used_bytes(), written.size() * unit);
    EXPECT_EQ(volume->free_bytes(), memory.size() - written.size() * unit);
  }
  rig::Driver driver(test::must(rig::open_text("ram:16M")));
  expect_only_zeros_in_holes(driver);
}

TEST(Extents, of_ram_are_the_pages_that_were_written) { expect_untouched_ram_to_be_holes(); }

TEST(Extents, of_ram_are_found_on_a_kernel_that_cannot_scan_its_pages) {
  test::with_calls_failing({SYS_ioctl}, ENOTTY, expect_untouched_ram_to_be_holes);
}

TEST(Extents, of_ram_are_all_of_it_if_the_kernel_does_not_say) {
  const auto volume = test::must(rig::open_text("ram:1M"));
  test::with_calls_failing({SYS_pread64}, EPERM, [&] {
    EXPECT_EQ(data_of(*volume), (ExtentList{{0, kMiB}}));
    EXPECT_FALSE(volume->used_bytes());
  });
}

}  // namespace
}  // namespace farblock::volume
