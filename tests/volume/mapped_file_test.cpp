// Reads of a file on tmpfs through its mapping.
#include "volume/file/mapped_file.h"

#include <filesystem>

#include "rig.h"

namespace farblock::volume {
namespace {

class Mapped : public ::testing::Test {
 protected:
  static constexpr std::size_t kBlockBytes = 4096;

  void SetUp() override {
    ASSERT_OK(os::install_bus_guard());
    rig::write_file(image_, content_);
    std::filesystem::resize_file(image_, 8 * kMiB);
    driver_.emplace(test::must(rig::open_text("file:" + image_)));
    ASSERT_NE(driver_->volume().direct_access().mapped_file, nullptr);
  }

  /// Into two segments. A chunk is looked at again only after many reads, so it tries that often.
  std::optional<rig::Data> read(std::uint64_t offset_bytes, std::size_t size_bytes = kBlockBytes) {
    rig::Data data(size_bytes);
    const std::array<iovec, 2> segments{{{data.data(), 3}, {data.data() + 3, size_bytes - 3}}};
    for (int i = 0; i < 300; ++i) {
      if (driver_->volume().direct_access().mapped_file->read(offset_bytes, size_bytes, segments))
        return data;
    }
    return std::nullopt;
  }

  [[nodiscard]] rig::Data content_at(std::size_t offset_bytes) const {
    const auto part = std::span(content_).subspan(offset_bytes, kBlockBytes);
    return {part.begin(), part.end()};
  }

  const test::Scratch scratch_{"/dev/shm"};
  const std::string image_ = scratch_.path("image");
  const rig::Data content_ = test::random_bytes(4 * kMiB, 1);
  std::optional<rig::Driver> driver_;
};

TEST_F(Mapped, a_read_sees_the_latest_write) {
  EXPECT_EQ(read(kMiB + 512), content_at(kMiB + 512));
  const rig::Data data = test::random_bytes(kBlockBytes, 2);
  ASSERT_OK(driver_->write(kMiB + 512, data));
  EXPECT_EQ(read(kMiB + 512), data);
}

TEST_F(Mapped, a_hole_is_left_alone_until_it_has_been_written) {
  const std::uint64_t before = rig::allocated_bytes(image_);
  EXPECT_FALSE(read(5 * kMiB));
  EXPECT_FALSE(read(4 * kMiB - kBlockBytes, 2 * kBlockBytes));
  EXPECT_FALSE(read(4 * kMiB - kBlockBytes));
  EXPECT_EQ(rig::allocated_bytes(image_), before);
  ASSERT_OK(driver_->write(4 * kMiB, content_));
  EXPECT_EQ(read(5 * kMiB), content_at(kMiB));
}

TEST_F(Mapped, space_that_was_given_back_is_not_taken_again_by_reads) {
  for (const auto& [operation, at] :
       {std::pair{block::Op::kDiscard, 0 * kMiB}, {block::Op::kWriteZeroes, 2 * kMiB}}) {
    ASSERT_TRUE(read(at) && read(at + kMiB));
    const std::uint64_t before = rig::allocated_bytes(image_);
    ASSERT_OK(driver_->run(
        {.operation = operation, .unmap = true, .offset_bytes = at, .length_bytes = 2 * kMiB}));
    EXPECT_FALSE(read(at));
    EXPECT_FALSE(read(at + kMiB));
    EXPECT_EQ(rig::allocated_bytes(image_), before - 2 * kMiB);
  }
}

TEST_F(Mapped, nothing_is_read_past_the_end_of_a_file_that_was_shortened_inside_a_page) {
  ASSERT_TRUE(read(kMiB));
  ASSERT_TRUE(read(0));
  std::filesystem::resize_file(image_, kMiB + 512);
  EXPECT_FALSE(read(kMiB));
  EXPECT_FALSE(read(0));  // The guard has replaced the whole mapping with zeros.
  EXPECT_EQ(driver_->read(0, kBlockBytes), content_at(0));
}

TEST_F(Mapped, what_the_volume_has_grown_by_is_left_to_the_usual_way) {
  ASSERT_OK(driver_->volume().grow(12 * kMiB));
  ASSERT_OK(driver_->write(8 * kMiB, content_));
  EXPECT_FALSE(read(9 * kMiB));
  EXPECT_EQ(read(0), content_at(0));
}

}  // namespace
}  // namespace farblock::volume
