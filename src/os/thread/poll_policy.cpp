// The figures and the arithmetic behind os/thread/poll_policy.h.
#include "os/thread/poll_policy.h"

#include <algorithm>

namespace farblock::os {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// What it is worth to be awake when a wait ends: the processor time that a sleep takes, that of the
// sleeper and of the thread that wakes it together, or the delay that a wake-up adds.
constexpr Duration kSleepCosts = microseconds(5);
constexpr Duration kSleepAndWakeUpCost = microseconds(15);
constexpr Duration kWakeUpTakes = microseconds(30);
constexpr Duration kContendedWakeUpTakes = microseconds(25);
// A thread that awaits one answer right after another sets the pace of its client, so each wake-up
// costs throughput too. Under a light load the next answer is awaited much later.
constexpr Duration kBackToBack = microseconds(50);
constexpr Duration kBackToBackAnswerIsWorth = microseconds(100);
// How far the past counts, for polling and against it.
constexpr Duration kMaxCredit = 3 * PollPolicy::kMaxWindow;
constexpr Duration kMaxDebt = PollPolicy::kMaxWindow;
// A poll that finds nothing on a contended core is charged this many times its length.
constexpr int kContendedMissFactor = 3;

// A wait that is slept through includes the wake-up, so waits can look too long only because nobody
// polls. After this many of them, polling is given a trial.
constexpr std::uint32_t kWaitsBeforeTrial = 256;
constexpr std::uint32_t kContendedWaitsBeforeTrial = 32;

// Each time that a core stops counting as contended, finding out costs a time slice if it still is.
constexpr Duration kMinContention = milliseconds(2);
constexpr Duration kMaxContention = std::chrono::seconds(1);
constexpr int kContentionGrowth = 8;
// To lose less than one part in this many of the time is no sign of a task that keeps running.
constexpr int kBearableLoss = 10;

}  // namespace

Duration PollPolicy::worth_of_wait() const {
  const bool answer = awaited_ == Awaited::kAnswer;
  if (answer && started_ - last_answer_ >= kBackToBack) return kSleepCosts;
  if (under_quota_) return kSleepAndWakeUpCost;
  if (contended_) return kContendedWakeUpTakes;
  return answer ? kBackToBackAnswerIsWorth : kWakeUpTakes;
}

Duration PollPolicy::begin_wait(Awaited what, TimePoint now) {
  awaited_ = what;
  started_ = now;
  contended_ = is_contended(now);
  worth_ = worth_of_wait();
  const Duration longest = contended_ ? kContendedWindow : kMaxWindow;
  Account& own = account();
  if (own.balance <= Duration::zero() && worth_ > kSleepCosts &&
      ++own.unpolled_waits >= (contended_ ? kContendedWaitsBeforeTrial : kWaitsBeforeTrial)) {
    own.balance = longest;
  }
  if (own.balance > Duration::zero()) own.unpolled_waits = 0;
  window_ = std::clamp(own.balance, Duration::zero(), longest);
  return window_;
}

void PollPolicy::end_wait(TimePoint now) {
  if (awaited_ == Awaited::kAnswer) last_answer_ = now;
  settle(now - started_);
}

void PollPolicy::settle(Duration length) {
  Account& own = account();
  if (length >= kMaxWindow) own.unpolled_waits = 0;
  // With no yields, a thread's polling may be what keeps its peer from running. A wait that is
  // short when it sleeps then says nothing for polling, and only a poll that found work counts for
  // it.
  const Duration gain = contended_ && length >= window_ ? -kContendedMissFactor * window_
                                                        : worth_ - std::min(length, kMaxWindow);
  own.balance = std::clamp(own.balance + gain, -kMaxDebt, kMaxCredit);
}

void PollPolicy::on_preempted(TimePoint now, Duration lost) {
  if (is_contended(now - lost)) return;
  const bool recurs = now - contended_until_ < kBearableLoss * lost;
  contended_for_ = std::clamp(recurs ? kContentionGrowth * contended_for_ : Duration::zero(),
                              kMinContention, kMaxContention);
  contended_until_ = now + contended_for_;
}

}  // namespace farblock::os
