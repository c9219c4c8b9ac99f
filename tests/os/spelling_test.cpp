// Suggestions for mistyped words.
#include "os/text/spelling.h"

#include "support/testing.h"

namespace farblock {
namespace {

std::string suggestion_for(std::string_view typed) {
  return nearest_word(typed, {"name", "file", "cpu", "json", "key-file", "read-only", "io-timeout",
                              "control-timeout", "verbose"})
      .value_or("");
}

TEST(Spelling, a_slip_or_a_part_gives_the_word) {
  EXPECT_EQ(suggestion_for("jsn"), "json");
  EXPECT_EQ(suggestion_for("flie"), "file");
  EXPECT_EQ(suggestion_for("READ_ONLY"), "read-only");
  EXPECT_EQ(suggestion_for("readonly"), "read-only");
  EXPECT_EQ(suggestion_for("key"), "key-file");
  EXPECT_EQ(suggestion_for("verb"), "verbose");
  EXPECT_EQ(suggestion_for("timeout"), "io-timeout");
}

TEST(Spelling, a_word_that_is_far_off_gives_nothing) {
  for (const char* typed : {"", "x", "path", "device", "size", "bogus", "write-only"}) {
    EXPECT_EQ(suggestion_for(typed), "") << typed;
  }
  EXPECT_EQ(suggestion_for(std::string(1'000'000, 'a')), "");
}

}  // namespace
}  // namespace farblock
