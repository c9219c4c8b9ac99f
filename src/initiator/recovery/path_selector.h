// The addresses of one volume: which to try next, for how long, and what each has answered.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "initiator/address.h"
#include "os/clock.h"

namespace farblock::initiator {

/// Whether `code` says only that a target could not be reached.
constexpr bool is_absence(Errc code) {
  return code == Errc::kRefused || code == Errc::kTimedOut || code == Errc::kDisconnected;
}

/// The paths take turns, so one that has just failed comes last. Failures are remembered for one
/// outage: until the next note_success().
class PathSelector {
 public:
  /// `addresses` is not empty. It starts at `first`, if that is one of them.
  explicit PathSelector(const std::vector<DiskAddress>& addresses, const std::string& first = "");

  [[nodiscard]] std::size_t size() const { return paths_.size(); }
  [[nodiscard]] const DiskAddress& current() const { return paths_[current_].address; }
  void move_on() { current_ = (current_ + 1) % paths_.size(); }

  /// Where there are others to try, a path's first connect gets only a part of `full`.
  [[nodiscard]] Duration connect_timeout(Duration full) const;

  /// Of the current path. `lasting`: trying again would not change it.
  /// Whether it is news: this path has not failed in such a way in this outage.
  bool note_failure(const Error& error, bool lasting = false);
  void note_success();

  /// Each path has failed, and not for lack of time.
  [[nodiscard]] bool all_failed() const;
  [[nodiscard]] bool all_failed_lastingly() const;
  [[nodiscard]] bool all_denied() const;
  /// Each path's last failure, in one line. A target's own answer gives the code, if there is one.
  /// Nothing if none has failed.
  [[nodiscard]] std::optional<Error> failures() const;

 private:
  struct Path {
    DiskAddress address;
    std::optional<Error> failure;
    std::uint32_t codes_seen = 0;  // A bit for each.
    bool was_hurried = false;      // Its last failure was the end of a shortened timeout.
    bool lasting = false;
  };

  [[nodiscard]] bool hurried() const { return size() > 1 && !paths_[current_].failure; }

  std::vector<Path> paths_;
  std::size_t current_ = 0;
};

}  // namespace farblock::initiator
