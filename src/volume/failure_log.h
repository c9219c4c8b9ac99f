// Turns the errno value of a volume's request into its result, and logs the cause.
#pragma once

#include <mutex>
#include <string>

#include "os/error.h"
#include "os/rate_limiter.h"

namespace farblock::volume {

/// A full disk fails every write, so not all are logged. Thread: any.
class FailureLog {
 public:
  FailureLog(std::string name, LogCallback sink) : name_(std::move(name)), log_(std::move(sink)) {}

  /// ENODATA stands for storage that has become shorter than the volume.
  Errc judge(const char* action, int error) {
    if (error == 0) return Errc::kOk;
    const Error cause = errno_error(error);
    if (may_log()) {
      log(log_, LogLevel::kError, "cannot {} {}: {}", action, name_,
          error == ENODATA ? "another process has shortened it" : cause.message);
    }
    return cause.code == Errc::kNoSpace ? Errc::kNoSpace : Errc::kIo;
  }

 private:
  bool may_log() {
    const std::lock_guard lock(mutex_);
    return limiter_.admit(os::now());
  }

  const std::string name_;
  const LogCallback log_;
  std::mutex mutex_;
  os::RateLimiter limiter_{1, std::chrono::seconds(1)};
};

}  // namespace farblock::volume
