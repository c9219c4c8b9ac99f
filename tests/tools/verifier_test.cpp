// Every way in which a disk can return wrong data, against the stamps.
#include "tools/bench/verifier.h"

#include "support/testing.h"

namespace farblock::tools {
namespace {

constexpr std::uint32_t kUnit = 4096;
using Unit = std::vector<std::byte>;

std::unique_ptr<Verifier> run_of(std::uint64_t seed, std::uint64_t first_generation,
                                 bool only_this_seed = false) {
  return test::must(
      make_stamp_verifier({16 * kUnit, kUnit, seed, first_generation, only_this_seed}));
}

Unit written_by(Verifier& run, std::uint64_t offset_bytes) {
  Unit data(kUnit);
  run.fill(offset_bytes, data);
  return data;
}

::testing::AssertionResult says(const CheckResult& result, std::string_view words) {
  if (result.mismatch.find(words) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the verdict is '" << result.mismatch << "'";
}

TEST(Stamps, only_the_latest_write_passes) {
  const auto run = run_of(1, 100);
  const Unit first = written_by(*run, kUnit);
  const Unit second = written_by(*run, kUnit);
  EXPECT_EQ(run->check(kUnit, second).mismatch, "");
  EXPECT_TRUE(says(run->check(kUnit, first), "4096 is stale: it has generation 100, not 101"));
  EXPECT_TRUE(says(run->check(kUnit, Unit(kUnit)), "has no stamp"));
}

TEST(Stamps, a_block_of_an_earlier_run_is_stale_whatever_its_seed) {
  const auto run = run_of(1, 200);
  written_by(*run, 0);
  EXPECT_TRUE(says(run->check(0, written_by(*run_of(1, 100), 0)), "stale"));
  EXPECT_TRUE(says(run->check(0, written_by(*run_of(2, 200), 0)), "stale"));
}

TEST(Stamps, a_misplaced_block_is_caught_by_its_writer_and_by_a_later_reader) {
  const auto run = run_of(1, 100);
  written_by(*run, 0);
  const Unit other = written_by(*run, kUnit);
  EXPECT_TRUE(says(run->check(0, other), "0 is misplaced: it was written for offset 4096"));
  EXPECT_TRUE(says(run_of(2, 200)->check(0, other), "misplaced"));
}

TEST(Stamps, a_torn_write_is_caught_at_its_first_old_sector) {
  const auto run = run_of(1, 100);
  Unit torn = written_by(*run, 0);
  std::copy_n(written_by(*run, 0).begin(), 1024, torn.begin());
  EXPECT_TRUE(says(run->check(0, torn), "1024 is stale"));
}

TEST(Stamps, a_change_to_any_byte_is_caught) {
  const auto run = run_of(1, 100);
  const Unit right = written_by(*run, 0);
  for (std::size_t at = 0; at < kUnit; ++at) {
    Unit wrong = right;
    wrong[at] ^= std::byte{1};
    ASSERT_NE(run->check(0, wrong).mismatch, "") << at;
  }
}

TEST(Stamps, a_reader_accepts_other_seeds_unless_it_was_given_one) {
  const Unit data = written_by(*run_of(1, 100), 0);
  const CheckResult result = run_of(2, 200)->check(0, data);
  EXPECT_EQ(result.mismatch, "");
  EXPECT_EQ(result.unchecked_bytes, 0);
  EXPECT_EQ(run_of(1, 200, true)->check(0, data).mismatch, "");
  EXPECT_TRUE(says(run_of(2, 200, true)->check(0, data), "stale: it has seed 1, not 2"));
}

TEST(Stamps, data_with_no_stamp_must_stay_the_same) {
  const auto run = run_of(1, 100);
  const Unit data = test::random_bytes(kUnit, 1);
  const CheckResult first = run->check(0, data);
  const CheckResult second = run->check(0, data);
  EXPECT_EQ(first.mismatch + second.mismatch, "");
  EXPECT_EQ(first.unchecked_bytes, kUnit);
  EXPECT_EQ(second.unchecked_bytes, 0);
  EXPECT_TRUE(says(run->check(0, test::random_bytes(kUnit, 2)), "changed between two reads"));
}

}  // namespace
}  // namespace farblock::tools
