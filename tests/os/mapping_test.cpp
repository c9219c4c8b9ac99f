// Mappings of a peer's files, and the guard against SIGBUS.
#include "os/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "os/units.h"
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

TEST(BusGuard, a_read_only_mapping_is_replaced_with_memory_that_no_limit_counts) {
  ASSERT_OK(install_bus_guard());
  const Fd file = shrinkable_file(kGiB);
  const auto mapping = must(Mapping::of_peer(file.get(), 0, kGiB, Protection::kRead));
  ASSERT_EQ(ftruncate(file.get(), 0), 0);
  load(mapping.data());
  EXPECT_TRUE(mapping.damaged());
  EXPECT_FALSE(is_accessible(mapping.bytes(), Protection::kReadWrite));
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
