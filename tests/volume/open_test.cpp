// Specs, and what opening a volume accepts, refuses and reports.
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <future>

#include "os/memory/mapping.h"
#include "rig.h"
#include "volume/identity/resolver.h"

namespace farblock::volume {
namespace {

using namespace rig;
using test::failed_with;
using test::must;
using test::random_bytes;

TEST(Spec, reads_every_option) {
  const Spec spec = must(
      parse_spec("file:a.img,size=1M,block-size=4k,direct,read-only,shared,id=a,,b,format=raw"));
  EXPECT_EQ(to_string(spec),
            "file:a.img,size=1048576,block-size=4096,direct,read-only,shared,format=raw,id=a,,b");
  EXPECT_EQ(to_string(must(parse_spec("ram:1GiB"))), "ram:1073741824,block-size=512");
}

TEST(Spec, a_path_may_hold_commas_spaces_and_accents) {
  const Spec spec = must(parse_spec("file:/mes données/a,,b=c:d,,,direct"));
  EXPECT_EQ(spec.path, "/mes données/a,b=c:d,");
  EXPECT_TRUE(spec.direct);
  EXPECT_EQ(must(parse_spec(to_string(spec))).path, spec.path);
}

TEST(Spec, names_an_rbd_image_and_how_to_reach_it) {
  const Spec full = must(
      parse_spec("rbd:p/n/a,,b@s,conf=/c,,d,user=u,keyring=k,open-timeout=2500ms,block-size=4k"));
  const RbdSpec expected{"p", "n", "a,b", "s", "/c,d", "u", "k", std::chrono::milliseconds(2500)};
  EXPECT_TRUE(full.rbd == expected);
  EXPECT_TRUE(full.read_only);
  EXPECT_TRUE(must(parse_spec(to_string(full))) == full);
  EXPECT_EQ(to_string(must(parse_spec("rbd:p/i"))), "rbd:p/i,block-size=512");
}

TEST(Spec, a_wrong_one_gets_the_right_form) {
  const std::pair<const char*, const char*> cases[] = {{"", "ram:SIZE or file:PATH"},
                                                       {"a.img", "ram:SIZE or file:PATH"},
                                                       {"file:", "ram:SIZE or file:PATH"},
                                                       {"ram:lots", "lots"},
                                                       {"ram:0", "multiple of 512"},
                                                       {"ram:6k,block-size=4k", "multiple of 4096"},
                                                       {"ram:1M,direct", "file:PATH"},
                                                       {"file:a,b", "as ,,"},
                                                       {"file:a,block-size=256", "512 to"},
                                                       {"file:a,block-size=128k", "to 65536"},
                                                       {"file:a,block-size=1000", "power"},
                                                       {"file:a,format=qcow2", "qemu-img convert"},
                                                       {"file:a,id=", "needs a value"},
                                                       {"ram:1M,id=a", "file:PATH"},
                                                       {"rbd:i", "rbd:POOL/IMAGE"},
                                                       {"rbd:p/", "rbd:POOL/IMAGE"},
                                                       {"rbd:a/b/c/d", "rbd:POOL/IMAGE"},
                                                       {"rbd:p/i@", "@SNAPSHOT"},
                                                       {"rbd:p/i,size=1M", "file:PATH"},
                                                       {"rbd:p/i,id=me", "user=NAME"},
                                                       {"rbd:p/i,conf=", "needs a value"},
                                                       {"rbd:p/i,open-timeout=nan", "give seconds"},
                                                       {"rbd:p/i,open-timeout=0", "give seconds"},
                                                       {"ram:1M,user=me", "rbd: volumes only"}};
  for (const auto& [text, words] : cases) {
    EXPECT_TRUE(failed_with(parse_spec(text), Errc::kInvalidArgument, words)) << text;
  }
}

std::size_t resident_bytes(std::span<std::byte> memory) {
  std::vector<unsigned char> pages(memory.size() / os::page_bytes());
  EXPECT_EQ(mincore(memory.data(), memory.size(), pages.data()), 0);
  return std::count(pages.begin(), pages.end(), 1) * os::page_bytes();
}

TEST(Ram, takes_memory_when_written_and_gives_it_back_unless_told_to_keep_it) {
  Driver driver(must(open_text("ram:64MiB")));
  const auto memory = driver.volume().direct_access().memory;
  const Request zero_all{.operation = block::Op::kWriteZeroes, .length_bytes = memory.size()};
  const Data data = random_bytes(4096, 1);
  EXPECT_EQ(resident_bytes(memory), 0);
  ASSERT_OK(driver.write(8 * kMiB, data));
  EXPECT_TRUE(std::equal(data.begin(), data.end(), memory.data() + 8 * kMiB));
  ASSERT_OK(driver.run(zero_all));
  EXPECT_EQ(resident_bytes(memory), 0);

  driver.volume().keep_pages();
  ASSERT_OK(driver.write(0, data));
  ASSERT_OK(driver.run({.operation = block::Op::kDiscard, .length_bytes = memory.size()}));
  EXPECT_GT(resident_bytes(memory), 0);
  ASSERT_OK(driver.run(zero_all));
  EXPECT_TRUE(driver.read(0, 4096) == Data(4096));
}

TEST(Ram, starts_with_the_content_of_a_file_that_fits) {
  const test::Scratch scratch;
  Data content = random_bytes(1000, 2);
  write_file(scratch.path("content"), content);
  Spec spec{.path = scratch.path("content"), .size_bytes = 1024};
  content.resize(1024);
  EXPECT_TRUE(Driver(must(open(spec))).read(0, 1024) == content);
  spec.size_bytes = 512;
  EXPECT_TRUE(failed_with(open(spec), Errc::kInvalidArgument, "longer than the volume's 512"));
}

TEST(Ram, stays_in_place_when_it_grows_and_says_how_far_it_can) {
  const auto volume = must(open_text("ram:512"));
  const auto before = volume->direct_access().memory;
  ASSERT_OK(volume->grow(64 * kMiB));
  EXPECT_EQ(volume->direct_access().memory.data(), before.data());
  EXPECT_EQ(volume->direct_access().memory.size(), 64 * kMiB);
  EXPECT_EQ(resident_bytes(volume->direct_access().memory), 0);
  EXPECT_TRUE(failed_with(volume->grow(kMiB * kGiB), Errc::kNoSpace, "at most"));
  EXPECT_EQ(volume->size_bytes(), 64 * kMiB);
}

TEST(Ram, each_has_an_identity_of_its_own) {
  EXPECT_NE(must(open_text("ram:4k"))->info().identity, must(open_text("ram:4k"))->info().identity);
}

class Opening : public ::testing::Test {
 protected:
  Result<std::shared_ptr<Volume>> open_image(const std::string& options = "") {
    return open_text("file:" + image_ + options, log_.callback());
  }

  void make_image(std::uint64_t size_bytes) {
    write_file(image_, {});
    std::filesystem::resize_file(image_, size_bytes);
  }

  test::Scratch scratch_{kDiskFolder};
  std::string image_ = scratch_.path("image");
  Log log_;
};

TEST_F(Opening, a_missing_file_is_created_only_with_a_size) {
  EXPECT_TRUE(failed_with(open_image(), Errc::kNotFound, "size=SIZE"));
  EXPECT_TRUE(failed_with(open_image(",size=1M,read-only"), Errc::kNotFound));
  EXPECT_FALSE(open_image(",size=8388607T"));
  EXPECT_FALSE(std::filesystem::exists(image_));
  EXPECT_EQ(must(open_image(",size=1G"))->info().size_bytes, kGiB);
  EXPECT_EQ(std::filesystem::file_size(image_), kGiB);
  EXPECT_LT(allocated_bytes(image_), kMiB);
}

TEST_F(Opening, an_existing_file_keeps_its_size_and_content) {
  const Data content = random_bytes(8192, 3);
  write_file(image_, content);
  for (const char* size : {",size=4k", ",size=1M"}) {
    EXPECT_EQ(must(open_image(size))->info().size_bytes, 8192);
    EXPECT_TRUE(read_file(image_) == content);
  }
  EXPECT_TRUE(log_.holds("keeps its 8192 bytes"));
}

TEST_F(Opening, a_file_that_grew_is_the_same_volume_with_its_new_size) {
  auto volume = must(open_image(",size=1M"));
  const std::uint64_t identity = volume->info().identity;
  ASSERT_OK(volume->grow(kGiB));
  volume.reset();
  volume = must(open_image());
  EXPECT_EQ(volume->size_bytes(), kGiB);
  EXPECT_EQ(volume->info().identity, identity);
  std::filesystem::resize_file(image_, kMiB);
  EXPECT_TRUE(failed_with(volume->grow(2 * kGiB), Errc::kIo, "shortened"));
}

// On tmpfs, because ext4 ends one block short of that.
TEST_F(Opening, a_sparse_volume_of_16_tib_takes_no_space_and_works_at_its_end) {
  const test::Scratch scratch("/dev/shm");
  Driver driver(must(open_text("file:" + scratch.path("image") + ",size=16TiB")));
  const std::uint64_t last = (std::uint64_t{16} << 40) - 512;
  const Data data = random_bytes(512, 5);
  EXPECT_EQ(allocated_bytes(scratch.path("image")), 0);
  ASSERT_OK(driver.write(last, data));
  EXPECT_TRUE(driver.read(last, 512) == data);
  EXPECT_TRUE(driver.read(last % (4 * kGiB), 512) == Data(512));
}

TEST_F(Opening, a_hundred_idle_volumes_share_their_threads) {
  const auto threads = [] {
    const std::filesystem::directory_iterator tasks("/proc/self/task");
    return std::distance(begin(tasks), end(tasks));
  };
  std::vector<std::shared_ptr<Volume>> volumes = {must(open_image(",size=1M"))};
  const auto with_one = threads();
  for (int i = 0; i < 100; ++i) {
    write_file(scratch_.path(std::to_string(i)), Data(512));
    volumes.push_back(must(open_text("file:" + scratch_.path(std::to_string(i)))));
  }
  EXPECT_LE(threads(), with_one);
  std::vector<Request> flushes(volumes.size(), {.operation = block::Op::kFlush});
  Driver driver(volumes.front());
  for (std::size_t i = 0; i < volumes.size(); ++i) driver.start(*volumes[i], flushes[i]);
  while (driver.in_flight() != 0) EXPECT_OK(driver.next().result);
  EXPECT_TRUE(test::eventually([&] { return threads() <= with_one; }));
}

TEST_F(Opening, an_odd_size_is_refused_or_rounded_with_the_sizes) {
  make_image(0);
  EXPECT_TRUE(failed_with(open_image(), Errc::kInvalidArgument, "0 bytes, less than one block"));
  make_image(511);
  EXPECT_TRUE(failed_with(open_image(), Errc::kInvalidArgument, "511 bytes"));
  make_image(123456789);
  EXPECT_EQ(must(open_image())->info().size_bytes, 123457024);
  EXPECT_TRUE(log_.holds("123456789 bytes") && log_.holds("served as 123457024 bytes"));
  EXPECT_EQ(std::filesystem::file_size(image_), 123456789);
}

TEST_F(Opening, a_refused_image_of_an_odd_size_is_not_said_to_be_served) {
  Data content(5000);
  std::ranges::copy(bytes_of_text("QFI\xfb"), content.begin());
  content[7] = std::byte{3};
  write_file(image_, content);
  EXPECT_TRUE(failed_with(open_image(",size=1M"), Errc::kUnsupported, "qemu-img convert"));
  EXPECT_FALSE(log_.holds("5000 bytes"));
}

TEST_F(Opening, a_new_file_is_removed_again_only_while_it_is_blank_and_unused) {
  const Spec spec{.kind = Kind::kFile, .path = image_, .size_bytes = kMiB, .lock_timeout = {}};
  const StateLocation location{scratch_.path(), "v"};
  auto volume = must(open(spec, {}, location));
  const std::uint64_t identity = volume->info().identity;
  EXPECT_FALSE(remove_blank_file(spec, location, identity));
  volume.reset();
  EXPECT_TRUE(remove_blank_file(spec, location, identity));
  EXPECT_FALSE(std::filesystem::exists(image_) || was_served(spec, location));

  volume = must(open(spec, {}, location));
  const std::uint64_t written = volume->info().identity;
  ASSERT_OK(Driver(std::move(volume)).write(kMiB / 2, random_bytes(512, 1)));
  EXPECT_FALSE(remove_blank_file(spec, location, written));
  EXPECT_TRUE(std::filesystem::exists(image_) && was_served(spec, location));
}

TEST_F(Opening, the_last_bytes_of_an_odd_file_are_served_with_zeros_after_them) {
  const test::Scratch in_ram("/dev/shm");
  for (const auto& [path, options] :
       {std::pair{image_, ""}, {image_, ",direct"}, {in_ram.path("image"), ""}}) {
    Data content = random_bytes(5000, 6);
    write_file(path, content);
    content.resize(8192);
    Driver driver(must(open_text("file:" + path + ",block-size=4k" + options)));
    EXPECT_TRUE(driver.read(0, 8192) == content) << path << options;
    EXPECT_OK(driver.flush());
    const Data last = random_bytes(4096, 7);
    ASSERT_OK(driver.write(4096, last));
    EXPECT_TRUE(driver.read(4096, 4096) == last);
    EXPECT_OK(driver.volume().grow(kMiB));
  }
}

TEST_F(Opening, what_is_no_file_or_block_device_is_refused) {
  ASSERT_EQ(mkfifo(image_.c_str(), 0600), 0);
  EXPECT_TRUE(failed_with(open_image(",read-only"), Errc::kInvalidArgument, "neither a file"));
  EXPECT_TRUE(failed_with(open_text("file:" + scratch_.path()), Errc::kInvalidArgument));
}

TEST_F(Opening, the_identity_follows_the_file_and_not_its_name) {
  make_image(4096);
  const std::uint64_t identity = must(open_image())->info().identity;
  std::filesystem::rename(image_, scratch_.path("moved"));
  EXPECT_EQ(must(open_text("file:" + scratch_.path("moved")))->info().identity, identity);
  std::filesystem::remove(scratch_.path("moved"));
  make_image(4096);
  EXPECT_NE(must(open_image())->info().identity, identity);
}

TEST_F(Opening, readers_share_a_file_and_a_writer_has_it_alone) {
  make_image(4096);
  {
    const auto reader = must(open_image(",read-only"));
    EXPECT_OK(open_image(",read-only"));
    EXPECT_TRUE(failed_with(open_image(), Errc::kBusy, "in use"));
  }
  const auto writer = must(open_image());
  EXPECT_TRUE(failed_with(open_image(), Errc::kBusy, image_));
  EXPECT_TRUE(failed_with(open_image(",read-only"), Errc::kBusy));
}

TEST_F(Opening, a_successor_waits_for_the_locks) {
  make_image(4096);
  auto first = must(open_image());
  const Spec patient{.kind = Kind::kFile, .path = image_, .lock_timeout = std::chrono::minutes(1)};
  auto second = std::async(std::launch::async, [&] { return open(patient); });
  EXPECT_EQ(second.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  first.reset();
  EXPECT_OK(second.get());
}

TEST_F(Opening, direct_io_on_4k_sectors_needs_4k_blocks_and_buffered_does_not) {
  make_image(kMiB);
  const auto device = LoopDevice::attach(image_, 4096);
  if (!device) SKIP_REQUIRED(device.error().message);
  const std::string source = "file:" + device->path();
  EXPECT_TRUE(
      failed_with(open_text(source + ",direct"), Errc::kInvalidArgument, "block-size=4096"));
  const Info direct = must(open_text(source + ",direct,block-size=4096"))->info();
  EXPECT_EQ(direct.memory_alignment_bytes, 4096);
  EXPECT_TRUE(direct.io_outlives_process);

  Driver driver(must(open_text(source)));
  Data data = random_bytes(1024, 4);
  ASSERT_OK(driver.write(512, data));
  const Request sector{.operation = block::Op::kDiscard, .offset_bytes = 2048, .length_bytes = 512};
  ASSERT_OK(driver.run(sector));
  ASSERT_OK(driver.run(
      {.operation = block::Op::kWriteZeroes, .offset_bytes = 1024, .length_bytes = 512}));
  std::fill_n(data.data() + 512, 512, std::byte{});
  EXPECT_TRUE(driver.read(512, 1024) == data);
}

TEST_F(Opening, a_device_is_known_by_what_is_behind_it) {
  make_image(kMiB);
  write_file(scratch_.path("other"), Data(kMiB));
  const auto device = LoopDevice::attach(image_);
  if (!device) SKIP_REQUIRED(device.error().message);
  const auto identity = [](const LoopDevice& one) {
    return must(open_text("file:" + one.path()))->info().identity;
  };
  EXPECT_EQ(identity(*device), identity(must(LoopDevice::attach(image_))));
  EXPECT_NE(identity(*device), identity(must(LoopDevice::attach(scratch_.path("other")))));
}

TEST_F(Opening, a_device_that_takes_no_writes_is_served_only_read_only) {
  make_image(kMiB);
  const auto device = LoopDevice::attach(image_, 512, true);
  if (!device) SKIP_REQUIRED(device.error().message);
  EXPECT_TRUE(failed_with(open_text("file:" + device->path()), Errc::kReadOnly, ",read-only"));
  EXPECT_OK(open_text("file:" + device->path() + ",read-only"));
}

}  // namespace
}  // namespace farblock::volume
