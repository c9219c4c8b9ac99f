// Every operation, with the same results on every kind of volume.
#include <sys/syscall.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "os/error.h"
#include "os/memory/mapping.h"
#include "os/random.h"
#include "rig.h"
#include "volume/cluster_lock.h"

namespace farblock::volume {
namespace {

using namespace rig;
using test::failed_with;
using test::must;
using test::random_bytes;

constexpr std::size_t kSize = 2 * kMiB;

enum class Backing : std::uint8_t { kRam, kTmpfs, kDisk, kDevice, kRbd };

struct Case {
  const char* name;
  Backing backing;
  const char* options = "";
  long forbidden_call = -1;
  int error = EPERM;
};

void PrintTo(const Case& one, std::ostream* out) { *out << one.name; }

// tests/e2e/test_ceph.py sets it, and CEPH_CONF, when it runs this program on its cluster.
const char* rbd_pool() { return std::getenv("FARBLOCK_TEST_POOL"); }

class AnyVolume : public ::testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (GetParam().backing == Backing::kRbd) return make_rbd_image();
    const std::string image = scratch_.path("image");
    write_file(image, Data(kSize));
    source_ = GetParam().backing == Backing::kRam ? "ram:2MiB" : "file:" + image;
    if (GetParam().backing != Backing::kDevice) return;
    auto device = LoopDevice::attach(image);
    if (!device) SKIP_REQUIRED(device.error().message);
    source_ = "file:" + device->path();
    device_ = std::move(*device);
  }

  void drive(const std::function<void(Driver&)>& body, const std::string& options = "") {
    const auto run = [&] {
      Driver driver(must(open_text(source_ + GetParam().options + options)));
      ClusterLock* const cluster = driver.volume().cluster_lock();
      const Info& info = driver.volume().info();
      if (cluster && !info.read_only && !info.shared) must(cluster->take_claim({"test"}));
      body(driver);
    };
    if (GetParam().forbidden_call < 0) return run();
    test::with_calls_failing({GetParam().forbidden_call}, GetParam().error, run);
  }

  void enlarge_device(std::size_t size_bytes) {
    shell(fmt::format("truncate -s {} {} && losetup -c {}", size_bytes, scratch_.path("image"),
                      device_.path()));
  }

  static std::size_t block_of(const Driver& driver) {
    return driver.volume().info().block_size_bytes;
  }

 private:
  // With small objects, so that requests cross their ends and cover whole ones.
  void make_rbd_image() {
    const std::string image = fmt::format("{}/{:x}", rbd_pool(), os::random_id());
    shell(fmt::format("rbd create --size {}B --object-size 256K {}", kSize, image));
    source_ = "rbd:" + image;
  }

  test::Scratch scratch_{GetParam().backing == Backing::kTmpfs ? "/dev/shm" : kDiskFolder};
  LoopDevice device_;
  std::string source_;
};

// Cuts `memory` into pieces of 0 to `most_bytes`.
std::vector<iovec> scatter(std::span<std::byte> memory, std::size_t most_bytes) {
  std::vector<iovec> segments;
  while (!memory.empty()) {
    const std::size_t size = std::min(memory.size(), segments.size() * 7919 % (most_bytes + 1));
    segments.push_back({memory.data(), size});
    memory = memory.subspan(size);
  }
  return segments;
}

TEST_P(AnyVolume, reads_what_was_written_up_to_its_last_block) {
  drive([](Driver& driver) {
    const std::size_t block = block_of(driver);
    EXPECT_EQ(driver.volume().info().size_bytes, kSize);
    const Data first = random_bytes(kMiB, 1);
    const Data last = random_bytes(block, 2);
    ASSERT_OK(driver.write(block, first));
    ASSERT_OK(driver.write(kSize - block, last, true));
    ASSERT_OK(driver.flush());
    EXPECT_TRUE(driver.read(0, block) == Data(block));
    EXPECT_TRUE(driver.read(block, kMiB) == first);
    EXPECT_TRUE(driver.read(kSize - block, block) == last);
  });
}

TEST_P(AnyVolume, takes_any_number_of_segments_at_any_alignment) {
  drive([](Driver& driver) {
    constexpr std::size_t kLength = 640 * kKiB;
    for (const std::size_t most_bytes : {300, 70'000}) {  // More than IOV_MAX pieces, and fewer.
      Data source = random_bytes(kLength + 3, most_bytes);
      Data copy(kLength + 1);
      const auto from = scatter(std::span(source).subspan(3), most_bytes);
      const auto to = scatter(std::span(copy).subspan(1), most_bytes + 1);
      Request request{.operation = block::Op::kWrite, .length_bytes = kLength, .segments = from};
      ASSERT_OK(driver.run(request));
      request.operation = block::Op::kRead;
      request.segments = to;
      ASSERT_OK(driver.run(request));
      const Data expected(source.begin() + 3, source.end());
      EXPECT_TRUE(Data(copy.begin() + 1, copy.end()) == expected);
      EXPECT_TRUE(driver.read(0, kLength) == expected);
    }
  });
}

TEST_P(AnyVolume, zeroes_a_range_and_leaves_its_neighbours) {
  drive([](Driver& driver) {
    const std::size_t block = block_of(driver);
    const Data content = random_bytes(kMiB, 3);
    for (const bool unmap : {false, true}) {
      for (const std::size_t length : {block, 600 * kKiB + block}) {
        ASSERT_OK(driver.write(0, content));
        ASSERT_OK(driver.run({.operation = block::Op::kWriteZeroes,
                              .force_unit_access = unmap,
                              .unmap = unmap,
                              .offset_bytes = 3 * block,
                              .length_bytes = length}));
        Data expected = content;
        std::fill_n(expected.data() + 3 * block, length, std::byte{});
        EXPECT_TRUE(driver.read(0, kMiB) == expected) << length << " bytes, unmap " << unmap;
      }
    }
  });
}

TEST_P(AnyVolume, a_discard_leaves_its_neighbours) {
  drive([](Driver& driver) {
    const std::size_t block = block_of(driver);
    const Data edge = random_bytes(block, 4);
    ASSERT_OK(driver.write(0, edge));
    ASSERT_OK(driver.write(kSize - block, edge));
    ASSERT_OK(driver.run({.operation = block::Op::kDiscard,
                          .offset_bytes = block,
                          .length_bytes = kSize - 2 * block}));
    EXPECT_TRUE(driver.read(0, block) == edge);
    EXPECT_TRUE(driver.read(kSize - block, block) == edge);
  });
}

TEST_P(AnyVolume, grows_and_keeps_its_content) {
  drive([this](Driver& driver) {
    Volume& volume = driver.volume();
    const std::size_t block = block_of(driver);
    const Data data = random_bytes(block, 7);
    const std::size_t size = 3 * kSize + block;
    ASSERT_OK(driver.write(kSize - block, data));
    EXPECT_TRUE(failed_with(volume.grow(kSize - block), Errc::kInvalidArgument, "cannot shrink"));
    EXPECT_TRUE(failed_with(volume.grow(size + 1), Errc::kInvalidArgument, "multiple of"));
    EXPECT_TRUE(failed_with(volume.grow(0 - block), Errc::kNoSpace));
    EXPECT_OK(volume.grow(kSize));
    EXPECT_EQ(driver.write(kSize, data), Errc::kOutOfRange);
    if (GetParam().backing == Backing::kDevice) {
      EXPECT_TRUE(failed_with(volume.grow(size), Errc::kNoSpace, "enlarge the device first"));
      enlarge_device(size);
    }
    ASSERT_OK(volume.grow(size));
    EXPECT_EQ(volume.size_bytes(), size);
    EXPECT_TRUE(driver.read(kSize - block, block) == data);
    EXPECT_TRUE(driver.read(kSize, size - kSize) == Data(size - kSize));
    ASSERT_OK(driver.write(size - block, data));
    EXPECT_TRUE(driver.read(size - block, block) == data);
    EXPECT_EQ(driver.write(size, data), Errc::kOutOfRange);
  });
}

TEST_P(AnyVolume, a_wrong_request_fails_alone) {
  drive([](Driver& driver) {
    const Data block(block_of(driver));
    EXPECT_EQ(driver.write(kSize, block), Errc::kOutOfRange);
    EXPECT_EQ(driver.write(0 - block.size(), block), Errc::kOutOfRange);
    EXPECT_EQ(driver.write(1, block), Errc::kInvalidArgument);
    EXPECT_EQ(driver.write(0, Data(100)), Errc::kInvalidArgument);
    EXPECT_EQ(driver.run({.length_bytes = block.size()}), Errc::kInvalidArgument);
    EXPECT_OK(driver.run({.operation = block::Op::kDiscard}));
    EXPECT_OK(driver.write(0, block));
  });
}

TEST_P(AnyVolume, read_only_refuses_every_change) {
  drive(
      [](Driver& driver) {
        EXPECT_EQ(driver.write(0, random_bytes(4096, 5)), Errc::kReadOnly);
        for (const block::Op operation : {block::Op::kDiscard, block::Op::kWriteZeroes}) {
          EXPECT_EQ(driver.run({.operation = operation, .length_bytes = 4096}), Errc::kReadOnly);
        }
        EXPECT_TRUE(failed_with(driver.volume().grow(2 * kSize), Errc::kReadOnly));
        EXPECT_OK(driver.flush());
        EXPECT_TRUE(driver.read(0, 4096) == Data(4096));
      },
      ",read-only");
}

TEST_P(AnyVolume, more_requests_than_the_ring_holds_each_finish_once) {
  drive([](Driver& driver) {
    const Data content = random_bytes(kSize, 6);
    const auto memory = must(os::Mapping::anonymous(kSize));
    std::copy(content.begin(), content.end(), memory.data());
    std::vector<iovec> segments(kSize / 4096);
    std::vector<Request> requests(2 * segments.size(), {.operation = block::Op::kFlush});
    for (std::size_t i = 0; i < segments.size(); ++i) {
      segments[i] = {memory.data() + i * 4096, 4096};
      requests[2 * i] = {.operation = block::Op::kWrite,
                         .offset_bytes = i * 4096,
                         .length_bytes = 4096,
                         .segments = {&segments[i], 1}};
    }
    for (Request& request : requests) driver.start(driver.volume(), request);
    std::set<Request*> finished;
    while (driver.in_flight() != 0) EXPECT_TRUE(finished.insert(&driver.next()).second);
    EXPECT_EQ(finished.size(), requests.size());
    for (const Request& request : requests) ASSERT_OK(request.result);
    EXPECT_TRUE(driver.read(0, kSize) == content);
  });
}

TEST_P(AnyVolume, a_request_started_on_an_armed_channel_makes_it_readable) {
  drive([](Driver& driver) {
    Request flush{.operation = block::Op::kFlush};
    ASSERT_TRUE(driver.channel().arm());
    EXPECT_FALSE(os::wait_readable(driver.channel().fd(), {}));
    driver.start(driver.volume(), flush);
    EXPECT_TRUE(os::wait_readable(driver.channel().fd(), std::chrono::seconds(30)));
    EXPECT_EQ(&driver.next(), &flush);
  });
}

// Direct I/O on this machine's own disk may need blocks of 4 KiB.
constexpr const char* kDirect4k = ",direct,block-size=4k";

std::vector<Case> cases() {
  std::vector<Case> all = {{"ram", Backing::kRam},
                           {"tmpfs", Backing::kTmpfs},
                           {"file", Backing::kDisk},
                           {"direct", Backing::kDisk, kDirect4k},
                           {"device", Backing::kDevice},
                           {"direct_device", Backing::kDevice, ",direct"},
                           {"no_io_uring", Backing::kDisk, "", SYS_io_uring_setup},
                           {"direct_no_io_uring", Backing::kDisk, kDirect4k, SYS_io_uring_enter},
                           {"no_holes", Backing::kDisk, kDirect4k, SYS_fallocate, EOPNOTSUPP}};
  if (rbd_pool() != nullptr) all.push_back({"rbd", Backing::kRbd});
  return all;
}

INSTANTIATE_TEST_SUITE_P(On, AnyVolume, ::testing::ValuesIn(cases()),
                         [](const auto& one) { return one.param.name; });

}  // namespace
}  // namespace farblock::volume
