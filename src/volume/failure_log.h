// Turns the errno value of a volume's request into its result, and logs the cause.
#pragma once

#include <atomic>
#include <string>

#include "os/clock.h"
#include "os/error.h"

namespace farblock::volume {

/// A full disk fails every write, so not all are logged. Thread: any.
class FailureLog {
 public:
  FailureLog(std::string name, LogCallback sink) : name_(std::move(name)), log_(std::move(sink)) {}

  /// ENODATA stands for storage that has become shorter than the volume.
  Errc judge(const char* action, int error) {
    if (error == 0) return Errc::kOk;
    const Error cause = errno_error(error);
    const TimePoint time = os::now();
    if (time >= next_report_.load()) {
      next_report_ = time + std::chrono::seconds(1);
      log(log_, LogLevel::kError, "cannot {} {}: {}", action, name_,
          error == ENODATA ? "another process has shortened it" : cause.message);
    }
    return cause.code == Errc::kNoSpace ? Errc::kNoSpace : Errc::kIo;
  }

 private:
  const std::string name_;
  const LogCallback log_;
  std::atomic<TimePoint> next_report_{};
};

}  // namespace farblock::volume
