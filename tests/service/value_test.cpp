// A number in a configuration file means what the same digits mean on the command line.
#include "service/config/value.h"

#include <cmath>

#include "support/testing.h"

namespace farblock::service {
namespace {

using test::must;

template <typename T>
void expect_same(const Result<T>& typed, const Result<T>& parsed) {
  ASSERT_EQ(typed.has_value(), parsed.has_value());
  if (typed) {
    EXPECT_EQ(*typed, *parsed);
  } else {
    EXPECT_EQ(typed.error().message, parsed.error().message);
  }
}

TEST(Value, a_number_gives_the_same_result_or_error_as_its_text) {
  const std::vector<Scalar> numbers{
      0L,     7L,   660L,   -1L,   315'360'000L, 315'360'001L, INT64_MAX,   0.0,         -0.0,
      0.0001, 0.25, 4096.0, 1e300, HUGE_VAL,     std::nan(""), Octal{0660}, Octal{01777}};
  for (const Scalar& number : numbers) {
    const Scalar text = to_text(number);
    SCOPED_TRACE(to_text(number));
    expect_same(read_count(number, 0, 4096), read_count(text, 0, 4096));
    expect_same(to_size(number), to_size(text));
    expect_same(to_duration(number, true), to_duration(text, true));
    expect_same(to_duration(number, false), to_duration(text, false));
    expect_same(read_mode({number}), read_mode({text}));
  }
}

TEST(Value, a_number_counts_bytes_or_seconds_and_a_mode_is_always_octal) {
  EXPECT_EQ(must(to_size(4096L)), 4096U);
  EXPECT_EQ(must(to_duration(0.25, false)), std::chrono::milliseconds(250));
  EXPECT_EQ(must(read_mode({660L})), 0660U);
  EXPECT_EQ(must(read_mode({Octal{0660}})), 0660U);
}

}  // namespace
}  // namespace farblock::service
