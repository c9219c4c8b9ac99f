// The limit on events in a period.
#include "os/rate_limiter.h"

#include "support/testing.h"

namespace farblock::os {
namespace {

TEST(RateLimiter, admits_a_burst_in_each_period_from_its_first_event) {
  const auto at = [](int seconds) { return TimePoint(std::chrono::seconds(seconds)); };
  RateLimiter limiter(2, std::chrono::seconds(10));
  for (const int start : {0, 10, 25, 35}) {
    EXPECT_TRUE(limiter.admit(at(start)));
    EXPECT_FALSE(limiter.exhausted());
    EXPECT_TRUE(limiter.admit(at(start + 1)));
    EXPECT_TRUE(limiter.exhausted());
    EXPECT_FALSE(limiter.admit(at(start + 9)));
  }
}

}  // namespace
}  // namespace farblock::os
