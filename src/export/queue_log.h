// Logs the failures of one queue, ever more rarely.
#pragma once

#include <cstdint>
#include <string_view>

#include "export/io_request.h"

namespace farblock::exports {

/// Thread: the queue's.
class QueueLog {
 public:
  /// Both must outlive it.
  QueueLog(const LogCallback& sink, const QueueGrant& grant) : log_(sink), grant_(grant) {}

  void failure(const IoRequest& request, std::string_view why);
  /// Logs why a request fails. The line that follows with its response is then only for debugging.
  void cause(IoRequest& request, std::string_view why);
  void violation(std::string_view why) const;
  /// For a client that cannot be told that its requests wait for the limits.
  void long_wait(Duration waited) const;

 private:
  const LogCallback& log_;
  const QueueGrant& grant_;
  std::uint64_t failures_ = 0;
};

}  // namespace farblock::exports
