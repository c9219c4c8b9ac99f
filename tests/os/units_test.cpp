// Sizes and durations as people write them.
#include "os/text/units.h"

#include "support/testing.h"

namespace farblock {
namespace {

using test::failed_with;
using test::must;

TEST(Sizes, every_usual_spelling_is_read) {
  for (const char* text : {"4096", "4k", "4K", "4KiB", "4kib", "4 KiB", "4Ki", "4096B", "4.0K"}) {
    EXPECT_EQ(must(parse_size(text)), 4096) << text;
  }
  EXPECT_EQ(must(parse_size("1.5G")), 1536 * kMiB);
  EXPECT_EQ(must(parse_size("16TiB")), 16384 * kGiB);
}

TEST(Sizes, a_wrong_one_is_refused_with_the_right_form) {
  for (const char* text :
       {"", "k", "-1", "4x", "4KB", "1.2.3", "0.3K", "8E", "0x10", "4k4", "99999999999999999999"}) {
    EXPECT_TRUE(failed_with(parse_size(text), Errc::kInvalidArgument, "4KiB")) << text;
  }
}

TEST(Sizes, are_printed_in_their_largest_unit) {
  EXPECT_EQ(format_size(511), "511 bytes");
  EXPECT_EQ(format_size(4096), "4 KiB");
  EXPECT_EQ(format_size(1536 * kMiB), "1.5 GiB");
}

TEST(Durations, are_seconds_unless_they_have_a_unit) {
  for (const char* text : {"90", "90.0", "90s", "90 s", "90000ms", "1.5m", "1.5min", "0.025h"}) {
    EXPECT_EQ(must(parse_duration(text, false)).count(), 90'000) << text;
  }
  EXPECT_EQ(must(parse_duration("0.01ms", true)).count(), 1);
  EXPECT_EQ(must(parse_duration("0s", true)).count(), 0);
}

TEST(Durations, a_wrong_one_is_refused_with_the_right_form) {
  for (const char* text : {"", "s", "0", "0ms", "-1s", "nan", "inf", "1e30", "5 ", "5x", "1m30s"}) {
    EXPECT_TRUE(failed_with(parse_duration(text, false), Errc::kInvalidArgument, "30s")) << text;
  }
}

}  // namespace
}  // namespace farblock
