// Notices a wait that makes no progress, by a periodic look, so that the I/O path reads no clock.
#pragma once

#include <cstdint>

#include "os/clock.h"

namespace farblock::fabric::detail {

class ProgressTimer {
 public:
  /// For how long the looks have seen `progress` at its present value.
  Duration since(std::uint64_t progress, TimePoint now) {
    if (!watching_ || progress != progress_) start_ = now;
    watching_ = true;
    progress_ = progress;
    return now - start_;
  }

 private:
  std::uint64_t progress_ = 0;
  TimePoint start_;
  bool watching_ = false;
};

}  // namespace farblock::fabric::detail
