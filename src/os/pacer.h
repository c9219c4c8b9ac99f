// What a polling thread does when it finds no work: spin, yield, or go to sleep.
#pragma once

#include <cstdint>

#include "os/clock.h"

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

/// Thread: one. Alone on its core it spins, with a rare yield to find out whether that is still
/// so. While its yields let another thread run, it yields after every miss.
class Pacer {
 public:
  /// How long after the last work a thread goes to sleep.
  static constexpr Duration kPollFor = std::chrono::microseconds(200);

  /// After a poll that found work, and after a sleep.
  void reset() { misses_ = 0; }

  /// After a poll that found none. Waits a moment; true once it is time to sleep.
  bool miss() {
    if (++misses_ % kSpinsPerLook != 0 && shared_for_ == 0) {
      relax_cpu();
      return false;
    }
    return look();
  }

 private:
  static constexpr std::uint32_t kSpinsPerLook = 32;

  bool look();
  bool was_switched_out();

  std::uint32_t misses_ = 0;
  std::uint32_t shared_for_ = 0;  // Yields left before the core counts as ours alone.
  long switches_ = 0;
  TimePoint idle_since_;
  TimePoint last_yield_;
};

}  // namespace farblock::os
