// Monotonic time.
#pragma once

#include <chrono>
#include <ctime>

namespace farblock {

using Duration = std::chrono::nanoseconds;
using TimePoint = std::chrono::steady_clock::time_point;

/// `start` + `duration`, or TimePoint::max() if that would overflow.
constexpr TimePoint after(TimePoint start, Duration duration) {
  return duration >= TimePoint::max() - start ? TimePoint::max() : start + duration;
}

/// For messages.
constexpr double in_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

constexpr double in_microseconds(Duration duration) { return in_seconds(duration) * 1e6; }

namespace os {

inline TimePoint now() { return std::chrono::steady_clock::now(); }

/// Up to one kernel tick behind now(), and several times cheaper.
inline TimePoint coarse_now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return TimePoint(std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec));
}

}  // namespace os
}  // namespace farblock
