// UnitSet against a plain bitmap.
#include "export/snapshot/unit_set.h"

#include <random>

#include "os/text/units.h"
#include "support/testing.h"

namespace farblock::exports::snapshots {
namespace {

TEST(UnitSet, finds_the_runs_that_a_plain_bitmap_has) {
  constexpr std::uint64_t kUnits = 100'000;  // Several leaves, and a part of one.
  constexpr std::uint64_t kSizeBytes = kUnits * 4096 - 512;
  std::mt19937_64 random(1);
  UnitSet set(kSizeBytes, 4096);
  std::string model(kUnits, '0');
  const auto bytes = [&](std::uint64_t first, std::uint64_t end) {
    return Range{first * 4096, end * 4096}.within({0, kSizeBytes});
  };
  for (int round = 0; round < 3000; ++round) {
    std::uint64_t first = random() % kUnits;
    std::uint64_t end = std::min(kUnits, first + 1 + random() % (round < 2990 ? 70 : 70'000));
    set.insert(bytes(first, end));
    model.replace(first, end - first, end - first, '1');

    first = random() % kUnits;
    end = first + 1 + random() % (kUnits - first);
    for (const bool present : {false, true}) {
      const std::uint64_t begin = std::min(end, model.find(present ? '1' : '0', first));
      const std::uint64_t stop = std::min(end, model.find(present ? '0' : '1', begin));
      const Range asked = bytes(first, end);
      ASSERT_TRUE((present ? set.first_present(asked) : set.first_absent(asked)) ==
                  (begin == end ? Range{asked.end, asked.end} : bytes(begin, stop)));
    }
  }
}

TEST(UnitSet, its_units_grow_with_the_volume) {
  EXPECT_EQ(UnitSet::unit_for(512, 4 * kKiB), 4 * kKiB);
  EXPECT_EQ(UnitSet::unit_for(256 * kGiB, 4 * kKiB), 4 * kKiB);
  EXPECT_EQ(UnitSet::unit_for(256 * kGiB + 512, 4 * kKiB), 8 * kKiB);
  EXPECT_EQ(UnitSet::unit_for(16384 * kGiB, 4 * kKiB), 256 * kKiB);
}

}  // namespace
}  // namespace farblock::exports::snapshots
