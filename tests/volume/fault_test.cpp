// File volumes on storage that is full, failing, frozen or restricted.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "os/error.h"
#include "rig.h"
#include "volume/file/uring.h"

namespace farblock::volume {
namespace {

using namespace rig;
using test::must;
using test::random_bytes;

class Faults : public ::testing::Test {
 protected:
  void with_mounts(const std::function<void()>& body) {
    std::filesystem::create_directory(mounted_);
    if (!with_private_mounts(body)) SKIP_REQUIRED("mounting needs root");
  }

  LoopDevice mount_ext4() {
    shell(fmt::format("mkfs.ext4 -q -b 4096 {} 16M >/dev/null", image_));
    LoopDevice device = must(LoopDevice::attach(image_));
    shell(fmt::format("mount {} {}", device.path(), mounted_));
    return device;
  }

  void expect_no_space_until_some_is_freed() {
    Driver driver(must(open_text("file:" + mounted_ + "/volume,size=1G", log_.callback())));
    const Data data = random_bytes(kMiB, 1);
    ASSERT_OK(driver.write(0, data));
    shell(fmt::format("! cat /dev/zero >{}/ballast 2>/dev/null", mounted_));
    // It starts on blocks that exist, so the kernel writes a part before it fails.
    EXPECT_EQ(driver.write(kMiB / 2, Data(4 * kMiB)), Errc::kNoSpace);
    EXPECT_TRUE(log_.holds("No space left"));
    EXPECT_TRUE(driver.read(0, 4096) == Data(data.begin(), data.begin() + 4096));
    shell(fmt::format("rm {0}/ballast; sync -f {0}", mounted_));
    ASSERT_OK(driver.write(8 * kMiB, data));
    EXPECT_OK(driver.flush());
    EXPECT_TRUE(driver.read(8 * kMiB, kMiB) == data);
  }

  test::Scratch scratch_{kDiskFolder};
  std::string image_ = scratch_.path("image");
  std::string mounted_ = scratch_.path("mounted");
  Log log_;
};

TEST_F(Faults, a_full_ext4_fails_writes_until_space_is_freed) {
  with_mounts([&] {
    const LoopDevice device = mount_ext4();
    expect_no_space_until_some_is_freed();
  });
}

TEST_F(Faults, a_full_tmpfs_fails_writes_until_space_is_freed) {
  with_mounts([&] {
    shell("mount -t tmpfs -o size=4M none " + mounted_);
    expect_no_space_until_some_is_freed();
  });
}

TEST_F(Faults, lost_writes_fail_the_flush_and_are_counted) {
  with_mounts([&] {
    shell(fmt::format("mount -t tmpfs -o size=64K none {0}; truncate -s 4M {0}/thin", mounted_));
    const LoopDevice device = must(LoopDevice::attach(mounted_ + "/thin"));
    Driver driver(must(open_text("file:" + device.path(), log_.callback())));
    ASSERT_OK(driver.write(0, random_bytes(2 * kMiB, 2)));
    EXPECT_EQ(driver.volume().failed_syncs(), 0);
    EXPECT_NE(driver.flush(), Errc::kOk);
    EXPECT_EQ(driver.volume().failed_syncs(), 1);
    EXPECT_TRUE(log_.holds("cannot sync " + device.path()));
  });
}

// On NFS a write can take the error in this way; see File::open_for_syncs().
TEST_F(Faults, a_write_back_error_that_the_writing_descriptor_has_reported_still_fails_the_flush) {
  with_mounts([&] {
    // The filesystem's own blocks are there, and no room is left for its files'.
    shell(fmt::format(
        "mount -t tmpfs -o size=4M none {0}; cd {0}; mkdir inner; truncate -s 32M thin; "
        "mkfs.ext4 -q -b 4096 -O ^has_journal -E nodiscard thin; mount -o loop,errors=continue "
        "thin inner",
        mounted_));
    Driver driver(must(open_text("file:" + mounted_ + "/inner/volume,size=16M")));
    ASSERT_OK(driver.write(0, random_bytes(8 * kMiB, 2)));
    const int writing = static_cast<UringVolume&>(driver.volume()).fd();
    ASSERT_NE(fdatasync(writing), 0);
    shell("mount -o remount,size=64M " + mounted_);
    EXPECT_NE(driver.flush(), Errc::kOk);
    EXPECT_EQ(driver.volume().failed_syncs(), 1);
    EXPECT_OK(driver.flush());
  });
}

TEST_F(Faults, force_unit_access_fails_when_its_sync_does) {
  test::with_calls_failing({SYS_fdatasync}, EIO, [&] {
    Driver driver(must(open_text("file:" + image_ + ",size=1M")));
    EXPECT_OK(driver.write(0, Data(512)));
    EXPECT_EQ(driver.write(0, Data(512), true), Errc::kIo);
    EXPECT_EQ(
        driver.run(
            {.operation = block::Op::kWriteZeroes, .force_unit_access = true, .length_bytes = 512}),
        Errc::kIo);
    EXPECT_EQ(driver.volume().failed_syncs(), 2);
  });
}

TEST_F(Faults, a_file_that_was_shortened_fails_the_reads_past_its_end) {
  Driver driver(must(open_text("file:" + image_ + ",size=1M", log_.callback())));
  std::filesystem::resize_file(image_, 4096);
  EXPECT_THROW(driver.read(0, 8192), std::runtime_error);
  EXPECT_TRUE(log_.holds("has shortened it"));
  EXPECT_EQ(driver.flush(), Errc::kIo);
  EXPECT_THROW(driver.read(0, 4096), std::runtime_error);
}

TEST_F(Faults, io_uring_is_used_unless_forbidden_and_then_the_log_says_so) {
  if (must(IoChannel::create())->uring() == nullptr) SKIP_REQUIRED("io_uring is forbidden here");
  test::with_calls_failing({SYS_preadv, SYS_preadv2}, EIO, [&] {
    Driver driver(must(open_text("file:" + image_ + ",size=1M", log_.callback())));
    const Data data = random_bytes(4096, 3);
    ASSERT_OK(driver.write(0, data));
    EXPECT_TRUE(driver.read(0, 4096) == data);
  });
  EXPECT_FALSE(log_.holds("io_uring"));
  test::with_calls_failing({SYS_io_uring_setup}, ENOSYS, [&] {
    EXPECT_EQ(must(IoChannel::create())->uring(), nullptr);
    EXPECT_OK(open_text("file:" + image_, log_.callback()));
  });
  EXPECT_TRUE(log_.holds("io_uring cannot be used here"));
}

TEST_F(Faults, space_is_given_back_only_where_that_was_allowed) {
  with_mounts([&] {
    const LoopDevice device = mount_ext4();
    const std::string file = mounted_ + "/volume";
    Driver driver(must(open_text("file:" + file + ",size=1M")));
    const auto space_after = [&](block::Op operation, bool unmap) {
      EXPECT_OK(driver.write(0, random_bytes(kMiB, 4)));
      EXPECT_OK(driver.run({.operation = operation, .unmap = unmap, .length_bytes = kMiB}));
      return allocated_bytes(file);
    };
    EXPECT_GE(space_after(block::Op::kWriteZeroes, false), kMiB);
    EXPECT_EQ(space_after(block::Op::kWriteZeroes, true), 0);
    EXPECT_EQ(space_after(block::Op::kDiscard, false), 0);
  });
}

TEST_F(Faults, a_mounted_device_is_refused) {
  with_mounts([&] {
    const LoopDevice device = mount_ext4();
    EXPECT_TRUE(test::failed_with(open_text("file:" + device.path()), Errc::kBusy, "mounted"));
  });
}

TEST_F(Faults, a_frozen_volume_delays_no_other_on_its_queue) {
  with_mounts([&] {
    const LoopDevice device = mount_ext4();
    const auto frozen = must(open_text("file:" + mounted_ + "/volume,size=1M"));
    Data block(4096);
    const iovec segment{block.data(), block.size()};
    std::vector<Request> stuck(
        1000, {.operation = block::Op::kWrite, .length_bytes = 4096, .segments = {&segment, 1}});
    Driver healthy(must(open_text("file:" + scratch_.path("healthy,size=1M"))));

    // Another process thaws it, also if this one dies: nothing can kill a frozen writer.
    const std::string thaw =
        "setsid sh -c 'timeout 60 cat; /usr/sbin/fsfreeze -u " + mounted_ + "'";
    std::unique_ptr<FILE, int (*)(FILE*)> thawer(popen(thaw.c_str(), "w"), pclose);
    shell("fsfreeze -f " + mounted_);
    for (Request& request : stuck) healthy.start(*frozen, request);
    const Data data = random_bytes(4096, 5);
    EXPECT_OK(healthy.write(0, data, true));
    EXPECT_TRUE(healthy.read(0, 4096) == data);
    // So many that, if files shared threads by a hash, one would share the frozen one's.
    for (int i = 0; i < 400; ++i) {
      write_file(scratch_.path(std::to_string(i)), block);
      const auto other = must(open_text("file:" + scratch_.path(std::to_string(i))));
      Request write{
          .operation = block::Op::kWrite, .length_bytes = 4096, .segments = {&segment, 1}};
      healthy.start(*other, write);
      ASSERT_EQ(&healthy.next(), &write);
    }
    EXPECT_EQ(healthy.in_flight(), stuck.size());

    thawer.reset();
    while (healthy.in_flight() != 0) EXPECT_OK(healthy.next().result);
  });
}

}  // namespace
}  // namespace farblock::volume
