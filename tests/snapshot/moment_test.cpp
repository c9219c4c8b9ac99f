// Copies and views hold one moment, on each kind of source and filesystem.
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <filesystem>

#include "snapshot_rig.h"

namespace farblock::exports::rig {
namespace {

constexpr std::uint64_t kBusyBytes = 4 * kMiB;
constexpr const char* kDirect = ",direct,block-size=4096";

// Two copies to files, one to another destination and a view, all at once, under two writers.
void check_moments(const std::string& spec, const std::string& folder) {
  SCOPED_TRACE(spec);
  const auto source = serve(open_volume(spec), folder);
  WriterQueue first(*source);
  WriterQueue second(*source);
  const std::uint32_t block_bytes = source->volume->info().block_size_bytes;
  const OrderedWriter low({&first, &second}, {0, kBusyBytes / 2}, block_bytes);
  const OrderedWriter high({&second, &first}, {kBusyBytes / 2, kBusyBytes / 2}, block_bytes);
  // `take` fixes a moment, and returns what reads it.
  const auto check = [&](auto take) {
    return std::jthread([&, take] {
      SCOPED_TRACE(spec);
      const std::array earliest{low.await(20), high.await(20)};
      const std::function<Data()> read = take();
      const std::array latest{low.await(0) + 1, high.await(0) + 1};
      low.await(50);
      const Data image = read();
      EXPECT_TRUE(low.shows_moment(image, earliest[0], latest[0]));
      EXPECT_TRUE(high.shows_moment(image, earliest[1], latest[1]));
    });
  };
  const auto to_file = [&](const std::string& path) {
    return [&, path] {
      EXPECT_OK(copy(source, path));
      return [path] { return read_file(path); };
    };
  };
  const std::array threads{check(to_file(folder + "/a")), check(to_file(folder + "/b")), check([&] {
                             MemoryDestination destination(kBusyBytes);
                             EXPECT_OK(copy(source, destination));
                             return [data = destination.data] { return data; };
                           }),
                           check([&] {
                             return [view = must(open_view(*source, {}))] {
                               return Driver(view).read(0, kBusyBytes);
                             };
                           })};
}

std::string new_file(const std::string& path, std::uint64_t size_bytes, const char* options = "") {
  return fmt::format("file:{},size={}{}", path, size_bytes, options);
}

std::vector<block::Extent> all_data(volume::Volume& volume, std::size_t at_once) {
  std::vector<block::Extent> data;
  for (std::uint64_t at = 0; at < volume.size_bytes();) {
    const auto map = must(volume.extents({at, volume.size_bytes() - at}, at_once));
    EXPECT_LE(map.data.size(), at_once);
    data.insert(data.end(), map.data.begin(), map.data.end());
    at = map.end_bytes;
  }
  return data;
}

// It would take hours if any step went through the holes.
void check_huge_volume(const std::string& folder, std::uint64_t size_bytes) {
  const auto source = serve(open_volume(new_file(folder + "/huge", size_bytes)));
  WriterQueue writer(*source);
  const Data data = random_bytes(2 * kMiB, 1);
  const std::vector<block::Extent> written{
      {0, 2 * kMiB}, {size_bytes / 2, 2 * kMiB}, {size_bytes - 2 * kMiB, 2 * kMiB}};
  for (const block::Extent& extent : written) ASSERT_OK(writer.write(extent.offset_bytes, data));
  ASSERT_OK(copy(source, folder + "/huge-copy"));
  const auto view = must(open_view(*source, {}));
  ASSERT_OK(writer.write(size_bytes / 2 + 8192, random_bytes(4096, 2)));
  ASSERT_OK(writer.write(size_bytes / 4, data));
  EXPECT_EQ(all_data(*view, 1), written);
  ASSERT_OK(writer.clear(Op::kDiscard, 0, size_bytes));
  for (const auto& moment : {view, open_volume("file:" + folder + "/huge-copy")}) {
    EXPECT_EQ(all_data(*moment, 2), written);
    for (const block::Extent& extent : written) {
      EXPECT_TRUE(Driver(moment).read(extent.offset_bytes, data.size()) == data);
    }
    EXPECT_TRUE(Driver(moment).read(size_bytes / 4, 4096) == Data(4096));
  }
}

// The file is neither whole blocks of its filesystem, nor of its volume.
void check_odd_size(const std::string& folder) {
  Data data = random_bytes(kMiB + 5 * 4096 + 1000, 3);
  write_file(folder + "/odd", data);
  const auto source = serve(open_volume("file:" + folder + "/odd"));
  FileDestination larger(folder + "/odd-copy", 2 * kMiB);
  ASSERT_OK(copy(source, larger));
  const auto view = must(open_view(*source, {}));
  const std::uint64_t size_bytes = view->size_bytes();
  ASSERT_OK(WriterQueue(*source).write(size_bytes - 1024, random_bytes(1024, 4)));
  data.resize(size_bytes);
  EXPECT_TRUE(Driver(view).read(0, size_bytes) == data);
  data.resize(2 * kMiB);
  EXPECT_TRUE(read_file(folder + "/odd-copy") == data);
}

void check_sharing(const std::string& folder, const std::string& name, const char* options) {
  constexpr std::uint64_t kSizeBytes = 8 * kMiB;
  const auto source = serve(open_volume(new_file(folder + "/" + name, kSizeBytes, options)));
  WriterQueue writer(*source);
  const Data data = random_bytes(kSizeBytes, 5);
  ASSERT_OK(writer.write(0, data));
  ASSERT_OK(Driver(source->volume).flush());
  const auto settled_free_bytes = [&] {
    syncfs(source->volume->regular_file());
    return free_bytes(folder);
  };
  const std::uint64_t before = settled_free_bytes();
  const auto clone = [&](int number) { return fmt::format("{}/{}{}", folder, name, number); };
  for (int number = 0; number < 20; ++number) ASSERT_OK(copy(source, clone(number)));
  // The volume does not take the reflinks for another process's writes.
  EXPECT_OK(Driver(source->volume).flush());
  const auto view = must(open_view(*source, {}));
  ASSERT_OK(writer.clear(Op::kDiscard, 0, kSizeBytes));
  EXPECT_TRUE(Driver(view).read(0, kSizeBytes) == data);
  EXPECT_GT(settled_free_bytes() + kSizeBytes / 4, before);
  EXPECT_TRUE(read_file(clone(19)) == data);
  EXPECT_FALSE(source->volume->damage());
}

void check_reflinks(const std::string& folder) {
  check_moments(new_file(folder + "/v", kBusyBytes), folder);
  check_moments(new_file(folder + "/d", kBusyBytes, kDirect), folder);
  check_huge_volume(folder, kTiB);
  check_odd_size(folder);
  check_sharing(folder, "buffered", "");
  check_sharing(folder, "direct", kDirect);
}

TEST(Moment, on_xfs) {
  if (!on_filesystem("xfs", 300, check_reflinks)) SKIP_REQUIRED("mounting needs root");
}

TEST(Moment, on_btrfs_with_and_without_checksums) {
  const bool ran = on_filesystem("btrfs", 300, [](const std::string& folder) {
    check_reflinks(folder);
    shell(fmt::format("touch {0}/nocow && chattr +C {0}/nocow", folder));
    check_sharing(folder, "nocow", "");
  });
  if (!ran) SKIP_REQUIRED("mounting needs root");
}

TEST(Moment, on_ext4) {
  const bool ran = on_filesystem("ext4", 600, [](const std::string& folder) {
    check_moments(new_file(folder + "/v", kBusyBytes), folder);
    check_moments(new_file(folder + "/d", kBusyBytes, kDirect), folder);
    check_huge_volume(folder, kTiB);
    check_odd_size(folder);
  });
  if (!ran) SKIP_REQUIRED("mounting needs root");
}

TEST(Moment, on_tmpfs) {
  const test::Scratch scratch("/dev/shm");
  check_moments(new_file(scratch.path("v"), kBusyBytes), scratch.path());
  check_huge_volume(scratch.path(), 16 * kTiB);
}

TEST(Moment, of_ram) {
  const test::Scratch scratch;
  check_moments(fmt::format("ram:{}", kBusyBytes), scratch.path());
}

TEST(Moment, of_a_device) {
  const test::Scratch scratch;
  shell(fmt::format("truncate -s {} {}", kBusyBytes, scratch.path("disk")));
  const auto device = volume::rig::LoopDevice::attach(scratch.path("disk"));
  if (!device) SKIP_REQUIRED(device.error().message);
  check_moments("file:" + device->path(), scratch.path());
}

}  // namespace
}  // namespace farblock::exports::rig
