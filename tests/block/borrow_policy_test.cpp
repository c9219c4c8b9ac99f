// BorrowPolicy, in front of a simulated disk that serves its requests in turn.
#include "export/staging/borrow_policy.h"

#include <gtest/gtest.h>

#include <deque>

namespace farblock::test {
namespace {

constexpr int kRequestsInManyCycles = 200'000;

class BorrowPolicyAtDepth : public ::testing::TestWithParam<std::size_t> {
 protected:
  /// Returns the share of the requests that borrowed. Each way takes that long for a request.
  double borrowed_share(int borrowed_us, int staged_us, int requests = kRequestsInManyCycles,
                        Duration pause = {}) {
    int borrowed = 0;
    for (int i = 0; i < requests; ++i) {
      if (in_flight_.empty()) now_ += pause * (i % 100);
      while (in_flight_.size() < GetParam()) in_flight_.push_back(policy_.begin(now_));
      borrowed += in_flight_.front() ? 1 : 0;
      now_ += std::chrono::microseconds(in_flight_.front() ? borrowed_us : staged_us);
      in_flight_.pop_front();
      policy_.end(1 << 20, now_);
    }
    return static_cast<double>(borrowed) / requests;
  }

 private:
  exports::BorrowPolicy policy_;
  std::deque<bool> in_flight_;
  TimePoint now_;
};

TEST_P(BorrowPolicyAtDepth, follows_the_faster_way_when_that_changes) {
  EXPECT_GT(borrowed_share(200, 400), 0.99);
  borrowed_share(1000, 400);
  EXPECT_LT(borrowed_share(1000, 400), 0.01);
  borrowed_share(200, 400);
  EXPECT_GT(borrowed_share(200, 400), 0.99);
}

TEST_P(BorrowPolicyAtDepth, makes_no_copy_for_a_small_gain_or_because_the_queue_was_idle) {
  EXPECT_GT(borrowed_share(440, 400, kRequestsInManyCycles, std::chrono::milliseconds(1)), 0.99);
}

TEST_P(BorrowPolicyAtDepth, soon_corrects_a_trial_that_a_stall_has_decided) {
  borrowed_share(10'000, 400, 32);
  EXPECT_GT(borrowed_share(200, 400, 10'000), 0.8);
}

INSTANTIATE_TEST_SUITE_P(Depths, BorrowPolicyAtDepth, ::testing::Values(1, 4, 128));

}  // namespace
}  // namespace farblock::test
