// Keeps a flood of one kind of line from filling the log.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/result.h"
#include "os/clock.h"

namespace farblock::service {

/// Lines are of one kind if they differ only in numbers and addresses, or in positions where many
/// different words have appeared, such as a peer's name. Each kind has a limit for each period.
/// Thread: one at a time.
class LogLimiter {
 public:
  static constexpr Duration kPeriod = std::chrono::seconds(5);
  static constexpr std::uint64_t kMaxWarnings = 10;    ///< Warnings or errors of one kind.
  static constexpr std::uint64_t kMaxInfoLines = 200;  ///< Lines of one kind at a lower level.

  struct Summary {
    LogLevel level = LogLevel::kInfo;
    std::uint64_t suppressed = 0;
    std::string last;
  };

  /// Returns whether to write the line. A suppressed line is counted.
  bool admit(LogLevel level, std::string_view line);
  [[nodiscard]] bool has_suppressed() const { return has_suppressed_; }
  /// Ends the period, and returns a summary of each kind that exceeded its limit.
  std::vector<Summary> end_period();

 private:
  // A node of a trie of the lines' words.
  struct Kind {
    std::map<std::string, std::size_t, std::less<>> next;
    std::uint64_t written = 0;
    Summary summary;
  };

  Kind& kind_of(LogLevel level, std::string_view line);

  std::vector<Kind> kinds_;
  bool has_suppressed_ = false;
};

}  // namespace farblock::service
