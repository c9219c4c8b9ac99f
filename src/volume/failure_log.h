// Converts the errno value of a request to its result, and logs the cause.
#pragma once

#include <mutex>
#include <string>

#include "os/error.h"
#include "os/rate_limiter.h"

namespace farblock::volume {

/// Logs one failure a second at most, because a full disk fails every write. Thread: any.
class FailureLog {
 public:
  FailureLog(std::string name, LogCallback sink) : name_(std::move(name)), log_(std::move(sink)) {}

  /// `error` may be 0. ENODATA means that the storage has become shorter than the volume.
  Errc report(const char* action, int error) {
    if (error == 0) return Errc::kOk;
    const Error cause = errno_error(error);
    if (std::unique_lock lock(mutex_); limiter_.admit(os::now())) {
      lock.unlock();
      log(log_, LogLevel::kError, "cannot {} {}: {}", action, name_,
          error == ENODATA ? "another process has shortened it" : cause.message);
    }
    return cause.code == Errc::kNoSpace ? Errc::kNoSpace : Errc::kIo;
  }

 private:
  const std::string name_;
  const LogCallback log_;
  std::mutex mutex_;
  os::RateLimiter limiter_{1, std::chrono::seconds(1)};
};

}  // namespace farblock::volume
