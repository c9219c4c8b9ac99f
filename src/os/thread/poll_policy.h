// Decides how long a thread that has no work polls before it sleeps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "os/clock.h"
#include "os/thread/contention_detector.h"

namespace farblock::os {

enum class Awaited : std::uint8_t {
  kAnswer,   ///< The end of something that it started, which is sure to come.
  kRequest,  ///< Anything else, which may not come at all.
};

/// Polling trades processor time for the delay of a wake-up. The policy keeps a balance for each
/// kind of wait. Every wait adds what it is worth to be awake when it ends, and takes away its own
/// length, whether the thread polled or slept through it. The thread may poll while the balance is
/// positive. So it polls while work comes in quick succession, and not at all under a light load.
/// Reads no clock and makes no system call, so it can be simulated.
class PollPolicy {
 public:
  /// The longest poll in one wait, and the same on a contended core.
  static constexpr Duration kMaxWindow = std::chrono::microseconds(200);
  static constexpr Duration kContendedWindow = std::chrono::microseconds(30);

  /// Under a CPU quota, time that is spent polling is missing for work. There a thread polls only
  /// where that takes less processor time than to sleep and be woken.
  explicit PollPolicy(bool under_quota) : under_quota_(under_quota) {}

  /// Starts a wait, and returns how long to poll in it. Zero means to sleep at once.
  Duration begin_wait(Awaited what, TimePoint now);
  /// What the thread was waiting for has come.
  void end_wait(TimePoint now);
  /// It has not come, and the thread waits no longer.
  void abandon_wait() { settle(kMaxWindow); }

  /// The thread has served this many requests. A wake-up delays every request of a batch, so a
  /// large batch makes it worth polling through a longer wait.
  void count_requests(std::size_t count) { served_ += count; }

  ContentionDetector contention;

 private:
  struct Account {
    Duration balance{};
    std::uint32_t unpolled_waits = 0;  // In a row, and none of them long.
    Duration max_window = kMaxWindow;
    bool last_wait_was_short = false;
  };

  Account& account() { return awaited_ == Awaited::kAnswer ? answers_ : requests_; }
  [[nodiscard]] Duration worth_of_wait() const;
  void credit_batch();
  void settle(Duration length);

  const bool under_quota_;
  Account answers_;
  Account requests_;
  TimePoint last_answer_;
  std::size_t served_ = 0;  // Since the last wait began.

  // Of the present wait.
  Awaited awaited_ = Awaited::kRequest;
  bool contended_ = false;
  TimePoint started_;
  Duration worth_{};
  Duration window_{};
};

}  // namespace farblock::os
