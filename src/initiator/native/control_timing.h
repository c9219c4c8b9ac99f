// The periods that follow from a disk's timeouts.
#pragma once

#include <algorithm>
#include <chrono>

#include "farblock/disk.h"
#include "os/clock.h"

namespace farblock::initiator::native {

/// The ticks are the queues' only timer, for their requests and for their connects.
inline Duration tick_period(const DiskOptions& options) {
  using namespace std::chrono_literals;
  Duration period = Duration(options.control_timeout) / 8;
  if (options.io_timeout != 0s) period = std::min(period, Duration(options.io_timeout) / 32);
  return std::clamp<Duration>(period, 5ms, 1s);
}

/// If there is another path, requests must have time left to fail over to it.
inline std::chrono::milliseconds keep_alive_timeout(const DiskOptions& options, std::size_t paths) {
  if (paths == 1) return options.control_timeout;
  auto timeout = options.control_timeout / 2;
  if (options.io_timeout.count() != 0) timeout = std::min(timeout, options.io_timeout / 3);
  return std::max(timeout, std::chrono::milliseconds(1));
}

}  // namespace farblock::initiator::native
