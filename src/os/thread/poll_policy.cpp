#include "os/thread/poll_policy.h"

#include <algorithm>
#include <utility>

namespace farblock::os {
namespace {

using std::chrono::microseconds;

// What it is worth to be awake when a wait ends: the processor time that a sleep takes, that of the
// sleeper and of the thread that wakes it together, or the delay that a wake-up adds.
constexpr Duration kSleepCosts = microseconds(5);
constexpr Duration kSleepAndWakeUpCost = microseconds(15);
constexpr Duration kWakeUpTakes = microseconds(50);
constexpr Duration kContendedWakeUpTakes = microseconds(25);
// A thread that awaits one answer right after another sets the pace of its client, so each wake-up
// costs throughput too. Under a light load the next answer is awaited much later.
constexpr Duration kBackToBack = microseconds(50);
constexpr Duration kBackToBackAnswerIsWorth = microseconds(100);
// How far the past counts, for polling and against it.
constexpr Duration kMaxCredit = 3 * PollPolicy::kMaxWindow;
constexpr Duration kMaxDebt = PollPolicy::kMaxWindow;
// A wait this long is a pause between bursts. Each one halves the window, down to a length that
// still spans the gaps within a burst. A wait that the full window would have spanned restores it.
constexpr Duration kPause = microseconds(500);
constexpr Duration kMinWindow = microseconds(25);
// A poll that finds nothing on a contended core is charged this many times its length.
constexpr int kContendedMissFactor = 3;

// A wait that is slept through includes the wake-up, so waits can look too long only because nobody
// polls. After this many of them, polling is given a trial.
constexpr std::uint32_t kWaitsBeforeTrial = 256;
constexpr std::uint32_t kContendedWaitsBeforeTrial = 32;

}  // namespace

Duration PollPolicy::worth_of_wait() const {
  const bool answer = awaited_ == Awaited::kAnswer;
  if (answer && started_ - last_answer_ >= kBackToBack) return kSleepCosts;
  if (under_quota_) return kSleepAndWakeUpCost;
  if (contended_) return kContendedWakeUpTakes;
  return answer ? kBackToBackAnswerIsWorth : kWakeUpTakes;
}

// The wait itself has counted for the batch's first request. A batch that came after a long wait
// earns nothing, because no poll would have lasted until it came.
void PollPolicy::credit_batch() {
  const auto served = static_cast<Duration::rep>(std::exchange(served_, 0));
  if (served <= 1 || under_quota_ || contended_) return;
  for (Account* each : {&answers_, &requests_}) {
    if (!each->last_wait_was_short) continue;
    each->balance = std::min(each->balance + (served - 1) * kWakeUpTakes, kMaxCredit);
  }
}

Duration PollPolicy::begin_wait(Awaited what, TimePoint now) {
  awaited_ = what;
  started_ = now;
  contended_ = contention.is_contended(now);
  credit_batch();
  worth_ = worth_of_wait();
  const Duration longest = contended_ ? kContendedWindow : kMaxWindow;
  Account& own = account();
  if (own.balance <= Duration::zero() && worth_ > kSleepCosts &&
      ++own.unpolled_waits >= (contended_ ? kContendedWaitsBeforeTrial : kWaitsBeforeTrial)) {
    own.balance = longest;
  }
  if (own.balance > Duration::zero()) own.unpolled_waits = 0;
  window_ = std::clamp(own.balance, Duration::zero(), std::min(longest, own.max_window));
  return window_;
}

void PollPolicy::end_wait(TimePoint now) {
  if (awaited_ == Awaited::kAnswer) last_answer_ = now;
  settle(now - started_);
}

void PollPolicy::settle(Duration length) {
  Account& own = account();
  own.last_wait_was_short = length < kMaxWindow;
  if (!own.last_wait_was_short) own.unpolled_waits = 0;
  if (length >= kPause) own.max_window = std::max(own.max_window / 2, kMinWindow);
  if (own.last_wait_was_short && length >= own.max_window) own.max_window = kMaxWindow;
  // With no yields, a thread's polling may be what keeps its peer from running. A wait that is
  // short when it sleeps then says nothing for polling, and only a poll that found work counts.
  const Duration gain = contended_ && length >= window_ ? -kContendedMissFactor * window_
                                                        : worth_ - std::min(length, kMaxWindow);
  own.balance = std::clamp(own.balance + gain, -kMaxDebt, kMaxCredit);
}

}  // namespace farblock::os
