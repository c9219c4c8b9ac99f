// Mappings of a peer's files, and the guard against SIGBUS.
#include "os/memory/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "os/memory/bus_guard.h"
#include "os/text/units.h"
#include "support/testing.h"

namespace farblock::os {
namespace {

using test::must;

Fd shrinkable_file(std::uint64_t size_bytes) {
  Fd file(memfd_create("test", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), static_cast<off_t>(size_bytes)), 0);
  return file;
}

std::byte load(const std::byte* address) {
  return *static_cast<const volatile std::byte*>(address);
}

TEST(Mapping, sealed_memory_is_shared_from_any_offset_and_cannot_shrink) {
  const Fd file = must(create_sealed_memory("test", kMiB));
  EXPECT_FALSE(can_shrink(file.get()));
  EXPECT_NE(ftruncate(file.get(), 0), 0);
  const auto own = must(Mapping::of_file(file.get(), 0, kMiB, Protection::kReadWrite));
  const auto peer = must(Mapping::of_peer(file.get(), 5001, 10, Protection::kRead));
  own.data()[5001] = std::byte{7};
  EXPECT_EQ(load(peer.data()), std::byte{7});
}

TEST(Mapping, a_range_outside_the_peer_s_file_is_refused) {
  const Fd file = must(create_sealed_memory("test", 4096));
  for (const std::uint64_t offset : {std::uint64_t{1}, ~std::uint64_t{0}}) {
    EXPECT_TRUE(test::failed_with(Mapping::of_peer(file.get(), offset, 4096, Protection::kRead),
                                  Errc::kOutOfRange));
  }
}

TEST(BusGuard, a_peer_that_shrinks_its_file_damages_only_that_mapping) {
  ASSERT_OK(install_bus_guard());
  const Fd shrunk = shrinkable_file(kMiB);
  const Fd whole = shrinkable_file(kMiB);
  const auto victim = must(Mapping::of_peer(shrunk.get(), 0, kMiB, Protection::kReadWrite));
  const auto bystander = must(Mapping::of_peer(whole.get(), 0, kMiB, Protection::kReadWrite));
  bystander.data()[0] = victim.data()[kMiB - 1] = std::byte{7};
  EXPECT_FALSE(victim.damaged());

  ASSERT_EQ(ftruncate(shrunk.get(), 0), 0);
  EXPECT_EQ(load(victim.data() + kMiB - 1), std::byte{0});
  EXPECT_TRUE(victim.damaged());
  EXPECT_EQ(load(bystander.data()), std::byte{7});
  EXPECT_FALSE(bystander.damaged());
}

TEST(BusGuard, a_mapping_that_takes_a_damaged_one_s_place_starts_whole) {
  ASSERT_OK(install_bus_guard());
  for (int round = 0; round < 3; ++round) {
    const Fd file = shrinkable_file(4096);
    const auto mapping = must(Mapping::of_peer(file.get(), 0, 4096, Protection::kRead));
    EXPECT_FALSE(mapping.damaged());
    ASSERT_EQ(ftruncate(file.get(), 0), 0);
    load(mapping.data());
    EXPECT_TRUE(mapping.damaged());
  }
}

TEST(BusGuard, the_pages_beside_a_missing_one_stay_the_file_s) {
  ASSERT_OK(install_bus_guard());
  const Fd file = shrinkable_file(kMiB);
  const auto mapping = must(Mapping::of_peer(file.get(), 0, kMiB, Protection::kReadWrite));
  std::ranges::fill(mapping.bytes(), std::byte{7});
  ASSERT_EQ(ftruncate(file.get(), kMiB / 2), 0);
  load(mapping.data() + kMiB / 2);
  EXPECT_TRUE(any_damage() && is_damaged(mapping.data()));
  EXPECT_EQ(load(mapping.data() + kMiB / 2 - 1), std::byte{7});
  EXPECT_EQ(why_missing(mapping.data()), "the file behind it has shrunk");
}

TEST(BusGuard, a_check_or_a_copy_that_meets_a_missing_page_changes_nothing) {
  ASSERT_OK(install_bus_guard());
  const Fd file = shrinkable_file(kMiB);
  const auto mapping = must(Mapping::of_peer(file.get(), 0, kMiB, Protection::kReadWrite));
  std::ranges::fill(mapping.bytes(), std::byte{7});
  ASSERT_EQ(ftruncate(file.get(), kMiB / 2), 0);
  std::vector<std::byte> copy(kMiB, std::byte{1});
  const Bytes present = mapping.bytes().first(kMiB / 2);
  const Bytes one_more = mapping.bytes().subspan(1, kMiB / 2);
  for (const bool for_writing : {false, true}) {
    EXPECT_TRUE(pages_present(present, for_writing));
    EXPECT_FALSE(pages_present(one_more, for_writing));
  }
  EXPECT_FALSE(copy_if_present(copy.data(), one_more));
  EXPECT_EQ(std::ranges::count(copy, std::byte{1}), kMiB);
  EXPECT_FALSE(mapping.damaged());
  EXPECT_TRUE(copy_if_present(copy.data(), present));
  EXPECT_EQ(std::ranges::count(copy, std::byte{7}), kMiB / 2);
}

TEST(BusGuard, many_missing_pages_do_not_use_up_the_process_s_mappings) {
  ASSERT_OK(install_bus_guard());
  constexpr std::size_t kFaults = 5000;
  const std::size_t size_bytes = kFaults * 2 * page_bytes();
  const Fd file = shrinkable_file(size_bytes);
  const auto mapping = must(Mapping::of_peer(file.get(), 0, size_bytes, Protection::kRead));
  ASSERT_EQ(ftruncate(file.get(), 0), 0);
  for (std::size_t at = 0; at < size_bytes; at += 2 * page_bytes()) load(mapping.data() + at);
  std::ifstream maps("/proc/self/maps");
  EXPECT_LT(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'), kFaults);
}

TEST(BusGuard, any_other_bus_error_still_ends_the_process) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  ASSERT_OK(install_bus_guard());
  const Fd file = shrinkable_file(0);
  const auto own = must(Mapping::of_file(file.get(), 0, 4096, Protection::kRead));
  EXPECT_DEATH(load(own.data()), "");
}

}  // namespace
}  // namespace farblock::os
