// Detects a stalled wait by periodic sampling, so that the I/O path reads no clock.
#pragma once

#include <cstdint>
#include <optional>

#include "os/clock.h"

namespace farblock::fabric::detail {

class ProgressTimer {
 public:
  /// Returns how long `progress` has had its present value, as far as these calls have seen.
  Duration since(std::uint64_t progress, TimePoint now) {
    if (progress != progress_) start_ = now;
    progress_ = progress;
    return now - start_;
  }

 private:
  std::optional<std::uint64_t> progress_;
  TimePoint start_;
};

}  // namespace farblock::fabric::detail
