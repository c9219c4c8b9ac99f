// Reads and writes through the page cache of a file on a disk.
#include <sys/mman.h>
#include <sys/syscall.h>

#include <filesystem>

#include "os/error.h"
#include "os/memory/mapping.h"
#include "rig.h"
#include "volume/file/adjacent_writes.h"

namespace farblock::volume {
namespace {

class Buffered : public ::testing::Test {
 protected:
  // A whole page on every processor.
  const std::size_t block_bytes_ = os::page_bytes();
  static constexpr std::size_t kBlocks = 64;

  void SetUp() override {
    std::ranges::copy(content_, memory_.data());
    for (std::size_t i = 0; i < kBlocks; ++i) {
      segments_[i] = {memory_.data() + i * block_bytes_, block_bytes_};
      requests_[i] = {.operation = block::Op::kWrite,
                      .offset_bytes = i * block_bytes_,
                      .length_bytes = block_bytes_,
                      .segments = {&segments_[i], 1}};
    }
  }

  [[nodiscard]] std::shared_ptr<Volume> open() const {
    return test::must(rig::open_text(fmt::format("file:{},size={}", image_, content_.size())));
  }

  static void run_together(rig::Driver& driver, std::span<Request> requests) {
    for (Request& request : requests) driver.start(driver.volume(), request);
    while (driver.in_flight() != 0) driver.next();
  }

  const test::Scratch scratch_{rig::kDiskFolder};
  const std::string image_ = scratch_.path("image");
  const rig::Data content_ = test::random_bytes(kBlocks * block_bytes_, 1);
  const os::Mapping memory_ = test::must(os::Mapping::anonymous(content_.size()));
  std::array<iovec, kBlocks> segments_{};
  std::array<Request, kBlocks> requests_;
};

TEST(AdjacentWrites, merges_only_what_continues_the_run_and_fits) {
  const std::vector<iovec> segments(40);
  std::deque<Request> requests;
  RequestList list;
  const auto add = [&](std::uint64_t offset_kib, std::uint64_t length_kib, std::size_t count = 1) {
    list.push(requests.emplace_back(Request{.offset_bytes = offset_kib * kKiB,
                                            .length_bytes = length_kib * kKiB,
                                            .segments = std::span(segments).first(count)}));
  };
  add(8, 4);
  add(12, 8, 2);
  add(4, 4);       // Before the run.
  add(12, 32);     // After a gap.
  add(44, 32);     // Fills the run.
  add(76, 4);      // One too many.
  add(80, 4, 40);  // Has too many segments.
  add(84, 128);    // Too long.
  {
    const AdjacentWrites first(list);
    EXPECT_EQ(first.parts().size(), 2);
    EXPECT_EQ(first.merged().offset_bytes, 8 * kKiB);
    EXPECT_EQ(first.merged().length_bytes, 12 * kKiB);
    EXPECT_EQ(first.merged().segments.size(), 3);
  }
  std::vector<std::size_t> counts;
  while (!list.empty()) counts.push_back(AdjacentWrites(list).parts().size());
  EXPECT_EQ(counts, (std::vector<std::size_t>{1, 2, 1, 1, 1}));
}

TEST_F(Buffered, adjacent_writes_all_land) {
  rig::Driver driver(open());
  run_together(driver, requests_);
  for (const Request& write : requests_) EXPECT_OK(write.result);
  EXPECT_TRUE(rig::read_file(image_) == content_);
}

TEST_F(Buffered, a_write_that_fails_does_not_fail_its_neighbours) {
  rig::Driver driver(open());
  ASSERT_EQ(mprotect(segments_[1].iov_base, block_bytes_, PROT_NONE), 0);
  run_together(driver, std::span(requests_).first(3));
  EXPECT_OK(requests_[0].result);
  EXPECT_EQ(requests_[1].result, Errc::kIo);
  EXPECT_OK(requests_[2].result);
  rig::Data expected(content_.data(), content_.data() + 3 * block_bytes_);
  std::fill_n(expected.data() + block_bytes_, block_bytes_, std::byte{});
  EXPECT_TRUE(driver.read(0, expected.size()) == expected);
}

TEST_F(Buffered, a_merged_write_with_force_unit_access_still_waits_for_its_sync) {
  test::with_calls_failing({SYS_fdatasync}, EIO, [&] {
    rig::Driver driver(open());
    requests_[1].force_unit_access = true;
    run_together(driver, std::span(requests_).first(3));
    EXPECT_OK(requests_[0].result);
    EXPECT_EQ(requests_[1].result, Errc::kIo);
    EXPECT_OK(requests_[2].result);
  });
}

TEST_F(Buffered, merged_writes_at_the_end_do_not_hide_that_the_file_was_shortened) {
  rig::Driver driver(open());
  ASSERT_OK(driver.run(requests_[0]));
  std::filesystem::resize_file(image_, block_bytes_);
  run_together(driver, std::span(requests_).last(2));
  EXPECT_EQ(requests_.back().result, Errc::kIo);
  EXPECT_LT(std::filesystem::file_size(image_), content_.size());
  EXPECT_EQ(driver.flush(), Errc::kIo);
}

TEST_F(Buffered, one_poll_takes_only_part_of_a_deep_queue_of_reads) {
  rig::write_file(image_, content_);
  rig::Driver driver(open());
  if (driver.channel().uring() == nullptr) SKIP_REQUIRED("io_uring is forbidden here");
  std::ranges::fill(memory_.bytes(), std::byte{});
  for (Request& request : requests_) {
    request.operation = block::Op::kRead;
    request.on_complete = [](Request& done) { EXPECT_OK(done.result); };
    driver.channel().start(driver.volume(), request);
  }
  driver.channel().poll();
  EXPECT_GT(driver.channel().in_flight(), kBlocks / 2);
  EXPECT_FALSE(driver.channel().arm());
  while (driver.channel().in_flight() != 0) driver.channel().poll();
  EXPECT_TRUE(std::ranges::equal(memory_.bytes(), content_));
}

}  // namespace
}  // namespace farblock::volume
