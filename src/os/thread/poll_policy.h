// Decides how long a thread that has no work polls before it sleeps.
#pragma once

#include <cstdint>

#include "os/clock.h"

namespace farblock::os {

/// What a thread is waiting for.
enum class Awaited : std::uint8_t {
  kAnswer,   ///< The end of something that it started, which is sure to come.
  kRequest,  ///< Anything else, which may not come at all.
};

/// Polling trades processor time for the delay of a wake-up. For each kind of wait this keeps a
/// balance: every wait adds what it is worth to be awake when it ends, and takes away its own
/// length, whether the thread polled or slept through it. The thread may poll for as long as the
/// balance is positive. So it polls while work comes in quick succession, and not at all under a
/// light load. Reads no clock and makes no system call, so it can be simulated.
class PollPolicy {
 public:
  /// The longest poll in one wait, and the same on a contended core.
  static constexpr Duration kMaxWindow = std::chrono::microseconds(200);
  static constexpr Duration kContendedWindow = std::chrono::microseconds(30);

  /// Under a CPU quota, time that is spent polling is missing for work. There a thread polls only
  /// where that takes less processor time than to sleep and be woken.
  explicit PollPolicy(bool under_quota) : under_quota_(under_quota) {}

  /// Starts a wait; how long to poll in it. Zero means to sleep at once.
  Duration begin_wait(Awaited what, TimePoint now);
  /// What the thread was waiting for has come.
  void end_wait(TimePoint now);
  /// It has not come, and the thread waits no longer.
  void abandon_wait() { settle(kMaxWindow); }

  /// Another task has had the core for `lost`, which ended `now`, while this thread was polling.
  /// The core then counts as contended for a while, and for longer each time that this recurs.
  void on_preempted(TimePoint now, Duration lost);
  /// On a contended core a thread must not yield: it would get the core back only when the other
  /// task's time slice ends, where a sleeper is woken at once.
  [[nodiscard]] bool is_contended(TimePoint now) const { return now < contended_until_; }

 private:
  struct Account {
    Duration balance{};
    std::uint32_t unpolled_waits = 0;  // In a row, and none of them long.
  };

  Account& account() { return awaited_ == Awaited::kAnswer ? answers_ : requests_; }
  [[nodiscard]] Duration worth_of_wait() const;
  void settle(Duration length);

  const bool under_quota_;
  Account answers_;
  Account requests_;
  TimePoint last_answer_;
  TimePoint contended_until_;
  Duration contended_for_{};

  // Of the present wait.
  Awaited awaited_ = Awaited::kRequest;
  bool contended_ = false;
  TimePoint started_;
  Duration worth_{};
  Duration window_{};
};

}  // namespace farblock::os
