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

/// Lines are of one kind if they differ only in numbers and addresses, or in places where many
/// different words have stood, such as a peer's name. Each kind has an allowance for each period.
/// Thread: one at a time.
class LogLimiter {
 public:
  static constexpr Duration kPeriod = std::chrono::seconds(5);
  static constexpr std::uint64_t kMaxComplaints = 10;  ///< Warnings or errors of one kind.
  static constexpr std::uint64_t kMaxNotes = 200;      ///< Lines of one kind at a lower level.

  struct Summary {
    LogLevel level = LogLevel::kInfo;
    std::uint64_t left_out = 0;
    std::string last;
  };

  /// Whether to write the line. If not, it is counted.
  bool admit(LogLevel level, std::string_view line);
  [[nodiscard]] bool has_left_out() const { return has_left_out_; }
  /// Ends the period; one entry for each kind that was over its allowance.
  std::vector<Summary> end_period();

 private:
  // A node of a tree of words, from the start of a line on.
  struct Kind {
    std::map<std::string, std::size_t, std::less<>> next;
    std::uint64_t written = 0;
    Summary summary;
  };

  Kind& kind_of(LogLevel level, std::string_view line);

  std::vector<Kind> kinds_;
  bool has_left_out_ = false;
};

}  // namespace farblock::service
