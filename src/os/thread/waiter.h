// What a thread does when a poll finds no work: spin, yield, or go to sleep.
#pragma once

#include <cstdint>

#include "os/clock.h"
#include "os/thread/poll_policy.h"

namespace farblock::os {

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct PollCounts {
  std::uint64_t hits = 0;    ///< Polls that found work.
  std::uint64_t misses = 0;  ///< Polls that found none.
};

/// A PollPolicy, applied to the real clock and scheduler. Thread: one.
///
/// While it polls it spins, with a rare yield in case the thread that is to give it work has been
/// woken on this very core. While its yields let another thread run, it yields after every miss.
/// If the other thread keeps the core for long, the core is contended, and it stops yielding.
class Waiter {
 public:
  Waiter();
  /// For blocking calls, which learn from the thread's earlier ones.
  static Waiter& of_this_thread();

  /// Calls `poll` until it gives true, and `sleep` with the time that is left when polling does not
  /// pay. False if `timeout` passed first.
  template <typename Poll, typename Sleep>
  bool wait(Awaited what, Duration timeout, Poll poll, Sleep sleep) {
    begin(what);
    const TimePoint deadline = after(now_, timeout);
    do {
      const bool polls = keep_polling();
      if (now_ >= deadline) {
        policy_.abandon_wait();
        return false;
      }
      if (!polls) sleep(deadline - now_);
    } while (!poll());
    end();
    return true;
  }

  // The steps of wait(), for a loop that has more to do between them.

  /// After the first poll that found no work.
  void begin(Awaited what);
  /// Before each further poll. Waits a moment; false if the caller should sleep instead.
  bool keep_polling() {
    if (!polling_ || ++spins_ % kSpinsPerCheck == 0 || shared_for_ != 0) return check_window();
    relax_cpu();
    return true;
  }
  /// After a poll that found work. The clock is read only after a sleep, so as not to delay it.
  void end() { policy_.end_wait(polling_ ? now_ : now()); }

  /// Lets other threads run. Returns false, and does not yield, while the core is contended.
  bool yield();
  /// See PollPolicy::count_requests().
  void count_requests(std::size_t count) { policy_.count_requests(count); }

 private:
  static constexpr std::uint32_t kSpinsPerCheck = 4;

  bool check_window();
  void yield_now();
  Duration read_clock();
  bool was_switched_out();

  PollPolicy policy_;
  bool polling_ = false;
  std::uint32_t spins_ = 0;
  std::uint32_t shared_for_ = 0;  // Yields left before the core counts as ours alone.
  long switches_ = 0;
  TimePoint now_;  // As last read.
  TimePoint poll_until_;
  TimePoint last_yield_;
};

}  // namespace farblock::os
