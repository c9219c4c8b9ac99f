// What happens in the middle of a snapshot: races, full and hung disks, and a source that fails.
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <filesystem>

#include "export/snapshot/kept_blocks.h"
#include "os/error.h"
#include "os/file.h"
#include "snapshot_rig.h"

namespace farblock::exports::rig {
namespace {

// A file of 8 MiB of data, which may be followed by a hole.
struct Source {
  explicit Source(const std::string& folder, std::uint64_t size_bytes = 8 * kMiB,
                  const char* options = "")
      : path(folder + "/v") {
    write_file(path, data);
    std::filesystem::resize_file(path, size_bytes);
    hooks = std::make_shared<HookedVolume>(open_volume("file:" + path + options));
    exported = serve(hooks);
    writer.emplace(*exported);
  }

  const std::string path;
  const Data data = random_bytes(8 * kMiB, 1);
  std::shared_ptr<HookedVolume> hooks;
  std::shared_ptr<ExportedVolume> exported;
  std::optional<WriterQueue> writer;
};

Errc read_result(const std::shared_ptr<volume::Volume>& view) {
  Data data(4096);
  const iovec segment{data.data(), data.size()};
  return Driver(view).run({.length_bytes = data.size(), .segments = {&segment, 1}});
}

class Trouble : public ::testing::Test {
 protected:
  const test::Scratch scratch{"/dev/shm"};
  const std::string copy_path = scratch.path("copy");
};

TEST_F(Trouble, a_write_between_the_start_and_the_end_of_a_read_is_not_seen) {
  Source source(scratch.path());
  const auto overwrite = [&] { EXPECT_OK(source.writer->write(4608, random_bytes(8192, 2))); };
  const auto view = must(open_view(*source.exported, {}));
  source.hooks->before_read = overwrite;
  EXPECT_TRUE(Driver(view).read(0, 8 * kMiB) == source.data);

  const Data before = read_file(source.path);
  source.hooks->before_read = [&] { EXPECT_OK(source.writer->clear(Op::kWriteZeroes, 512, 9216)); };
  ASSERT_OK(copy(source.exported, copy_path));
  EXPECT_TRUE(read_file(copy_path) == before);
  EXPECT_FALSE(read_file(source.path) == before);
}

TEST_F(Trouble, the_writer_may_grow_and_discard_the_volume_while_the_copy_stands_still) {
  Source source(scratch.path());
  source.hooks->before_extents = [&] {
    ASSERT_OK(source.hooks->grow(16 * kMiB));
    EXPECT_OK(source.writer->write(7 * kMiB, random_bytes(2 * kMiB, 2)));
    EXPECT_OK(source.writer->clear(Op::kDiscard, 0, 16 * kMiB));
  };
  ASSERT_OK(copy(source.exported, copy_path));
  EXPECT_TRUE(read_file(copy_path) == source.data);
}

TEST_F(Trouble, zeros_take_no_space_and_no_writes) {
  Source source(scratch.path());
  ASSERT_OK(source.writer->write(kMiB, Data(7 * kMiB)));
  ASSERT_OK(copy(source.exported, copy_path));
  EXPECT_EQ(volume::rig::allocated_bytes(copy_path), kMiB);
  MemoryDestination destination(8 * kMiB);
  ASSERT_OK(copy(source.exported, destination));
  EXPECT_EQ(destination.written_bytes, kMiB);
}

TEST_F(Trouble, a_destination_that_hangs_and_then_fails_does_not_hold_the_writer) {
  Source source(scratch.path());
  MemoryDestination destination(8 * kMiB);
  destination.before_write = [&]() -> Result<> {
    EXPECT_OK(source.writer->write(0, random_bytes(8 * kMiB, 2)));
    return fail(Errc::kNoSpace, "the cluster is full");
  };
  EXPECT_TRUE(failed_with(copy(source.exported, destination), Errc::kNoSpace, "cluster is full"));
}

TEST_F(Trouble, a_cancelled_copy_gives_its_space_back) {
  Source source(scratch.path());
  std::stop_source stop;
  source.hooks->before_read = [&] { stop.request_stop(); };
  FileDestination destination(copy_path, 8 * kMiB);
  EXPECT_TRUE(failed_with(copy(source.exported, destination, stop.get_token()), Errc::kCancelled));
  EXPECT_EQ(volume::rig::allocated_bytes(copy_path), 0U);
  EXPECT_OK(source.writer->write(0, Data(512)));
}

TEST_F(Trouble, a_failed_sync_of_the_source_fails_copies_and_views) {
  Source source(scratch.path());
  const auto view = must(open_view(*source.exported, {}));
  source.hooks->before_read = [&] { ++source.hooks->more_failed_syncs; };
  EXPECT_TRUE(failed_with(copy(source.exported, copy_path), Errc::kIo, "lost cached writes"));
  EXPECT_EQ(read_result(view), Errc::kIo);
  EXPECT_TRUE(failed_with(view->extents({0, 4096}, 1), Errc::kIo, "lost cached writes"));
}

TEST_F(Trouble, another_process_that_writes_or_shortens_the_source_fails_the_copy) {
  for (const char* const options : {"", ",read-only"}) {
    Source source(scratch.path(), 8 * kMiB, options);
    source.hooks->before_read = [&] {
      write_file(source.path, random_bytes(8 * kMiB, 2));
      std::filesystem::last_write_time(source.path, {});  // Whatever the clock's resolution.
    };
    EXPECT_TRUE(failed_with(copy(source.exported, copy_path), Errc::kIo, "another process"));
  }
  Source source(scratch.path());
  source.hooks->before_extents = [&] { std::filesystem::resize_file(source.path, kMiB); };
  EXPECT_TRUE(failed_with(copy(source.exported, copy_path), Errc::kIo, "shortened"));
}

TEST_F(Trouble, a_file_that_was_deleted_can_still_be_saved) {
  Source source(scratch.path());
  std::filesystem::remove(source.path);
  EXPECT_EQ(Driver(source.hooks).flush(), Errc::kIo);
  ASSERT_OK(copy(source.exported, copy_path));
  EXPECT_TRUE(read_file(copy_path) == source.data);
  EXPECT_TRUE(Driver(must(open_view(*source.exported, {}))).read(0, 8 * kMiB) == source.data);
}

TEST_F(Trouble, storage_with_snapshots_of_its_own_is_never_read_through_the_gate) {
  Source source(scratch.path());
  const Data moment = random_bytes(8 * kMiB, 2);
  write_file(scratch.path("own"), moment);
  source.hooks->own_snapshot = open_volume("file:" + scratch.path("own") + ",read-only");
  ASSERT_OK(copy(source.exported, copy_path));
  EXPECT_TRUE(read_file(copy_path) == moment);
  EXPECT_EQ(must(open_view(*source.exported, {})), *source.hooks->own_snapshot);
  source.hooks->own_snapshot = fail(Errc::kUnsupported, "not now");
  EXPECT_TRUE(failed_with(copy(source.exported, copy_path), Errc::kUnsupported, "not now"));
  EXPECT_TRUE(failed_with(open_view(*source.exported, {}), Errc::kUnsupported, "not now"));
}

TEST_F(Trouble, views_are_limited_and_have_no_name) {
  Source source(scratch.path());
  std::vector<std::shared_ptr<volume::Volume>> views(snapshots::KeptBlocks::kMaxForReaders);
  for (auto& view : views) view = must(open_view(*source.exported, {}));
  EXPECT_TRUE(failed_with(open_view(*source.exported, {}), Errc::kNoResources, "64 readers"));
  ASSERT_OK(source.writer->write(0, Data(4096)));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 1);
  views.pop_back();
  EXPECT_OK(open_view(*source.exported, {}));
}

TEST(Space, a_copy_that_cannot_fit_fails_and_leaves_the_reserve) {
  const auto check = [](unsigned size_mib, const char* words) {
    return on_filesystem("tmpfs", size_mib, [&](const std::string& folder) {
      Source source(folder);
      const std::uint64_t before = free_bytes(folder);
      EXPECT_TRUE(failed_with(copy(source.exported, folder + "/copy"), Errc::kNoSpace, words));
      EXPECT_EQ(free_bytes(folder), before);
    });
  };
  if (!check(12, "needs about 8 MiB") || !check(16, "leaves 512 KiB")) {
    SKIP_REQUIRED("mounting needs root");
  }
}

TEST(Space, a_sparse_writer_gets_the_space_that_a_copy_and_a_view_have_taken) {
  const bool ran = on_filesystem("tmpfs", 20, [](const std::string& folder) {
    Source source(folder, 32 * kMiB);
    volume::rig::Log log;
    const auto view = must(open_view(*source.exported, log.callback()));
    source.hooks->before_extents = [&] {
      ASSERT_OK(source.writer->write(0, random_bytes(4 * kMiB, 2)));
      ASSERT_TRUE(test::eventually([&] { return free_bytes(folder) == 4 * kMiB; }));
      EXPECT_OK(source.writer->write(8 * kMiB, random_bytes(11 * kMiB, 3)));
    };
    EXPECT_TRUE(failed_with(copy(source.exported, folder + "/copy"), Errc::kNoSpace));
    EXPECT_EQ(read_result(view), Errc::kNoSpace);
    EXPECT_TRUE(test::eventually([&] { return log.holds("snapshot of volume v has failed"); }));
    EXPECT_EQ(free_bytes(folder), kMiB);
    // With nothing left to give, the writer gets its own error.
    EXPECT_EQ(source.writer->write(24 * kMiB, random_bytes(2 * kMiB, 4)), Errc::kNoSpace);
  });
  if (!ran) SKIP_REQUIRED("mounting needs root");
}

TEST(Space, an_idle_view_yields_when_another_volume_has_used_the_reserve) {
  const bool ran = on_filesystem("tmpfs", 16, [](const std::string& folder) {
    Source source(folder);
    const auto view = must(open_view(*source.exported, {}));
    ASSERT_OK(source.writer->write(0, random_bytes(4 * kMiB, 2)));
    ASSERT_TRUE(test::eventually([&] { return free_bytes(folder) == 4 * kMiB; }));
    write_file(folder + "/other", Data(4 * kMiB));
    EXPECT_TRUE(test::eventually([&] { return free_bytes(folder) == 4 * kMiB; }));
    EXPECT_EQ(read_result(view), Errc::kNoSpace);
  });
  if (!ran) SKIP_REQUIRED("mounting needs root");
}

TEST_F(Trouble, a_disk_that_hangs_fails_the_snapshot_and_lets_the_writer_go_on) {
  const bool ran = on_filesystem("ext4", 32, [&](const std::string& folder) {
    Source source(scratch.path());
    const FileDestination destination(folder + "/old", 8 * kMiB);
    snapshots::CopyFile file(destination.fd(), folder);
    const auto saver = std::make_shared<snapshots::BlockSaver>(
        *source.exported, file,
        snapshots::BlockSaver::Setup{
            .size_bytes = 8 * kMiB, .buffers = 2, .patience = std::chrono::milliseconds(50)});
    EXPECT_OK(saver->start({}));
    EXPECT_EQ(ioctl(destination.fd(), FIFREEZE, 0), 0);
    EXPECT_OK(source.writer->write(0, random_bytes(4 * kMiB, 2)));
    EXPECT_TRUE(failed_with(saver->outcome(), Errc::kIo, "took no data"));
    EXPECT_EQ(ioctl(destination.fd(), FITHAW, 0), 0);
    EXPECT_TRUE(failed_with(saver->stop(), Errc::kIo, "took no data"));
  });
  if (!ran) SKIP_REQUIRED("mounting needs root");
}

}  // namespace
}  // namespace farblock::exports::rig
