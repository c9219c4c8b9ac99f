// The range check that every front end shares.
#include "block/range.h"

#include "support/testing.h"

namespace farblock::block {
namespace {

TEST(BlockRange, the_first_failing_check_gives_the_error) {
  EXPECT_EQ(check_range(Op::kFlush, 1, 9000, {8192, 512, false}), Errc::kOk);
  EXPECT_EQ(check_range(Op::kWrite, 1, 9000, {8192, 512, false}), Errc::kReadOnly);
  EXPECT_EQ(check_range(Op::kWrite, 1, 9000, {8192, 512, true}), Errc::kInvalidArgument);
  EXPECT_EQ(check_range(Op::kWrite, 512, 8192, {8192, 512, true}), Errc::kOutOfRange);
  EXPECT_EQ(check_range(Op::kWrite, 0, 8192, {8192, 512, true}), Errc::kOk);
}

TEST(BlockRange, the_transfer_limit_applies_only_to_requests_with_data) {
  EXPECT_EQ(check_range(Op::kRead, 0, 4096, {8192, 512, true}, 4096), Errc::kOk);
  EXPECT_EQ(check_range(Op::kRead, 0, 8192, {8192, 512, true}, 4096), Errc::kInvalidArgument);
  EXPECT_EQ(check_range(Op::kDiscard, 0, 8192, {8192, 512, true}, 4096), Errc::kOk);
}

TEST(BlockOp, any_byte_has_a_name) {
  EXPECT_STREQ(name_of(Op::kWriteZeroes), "write-zeroes");
  EXPECT_STREQ(name_of(Op{kOpCount}), "unknown request");
}

}  // namespace
}  // namespace farblock::block
