// Multipath: which of a volume's addresses to try next, when, and for how long.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "initiator/address.h"
#include "os/clock.h"

namespace farblock::initiator {

/// Whether `code` says only that a target could not be reached.
constexpr bool is_unreachable(Errc code) {
  return code == Errc::kRefused || code == Errc::kTimedOut || code == Errc::kDisconnected;
}

/// Tries the paths in turn, and remembers their failures until note_success(). Reads no clock.
class PathSelector {
 public:
  /// `addresses` must not be empty. The selector starts at `first`, if that is one of them.
  explicit PathSelector(const std::vector<DiskAddress>& addresses, const std::string& first = "") {
    assign(addresses, first);
  }
  /// Replaces the paths, and keeps the back-off.
  void assign(const std::vector<DiskAddress>& addresses, const std::string& first);

  [[nodiscard]] std::size_t size() const { return paths_.size(); }
  [[nodiscard]] const DiskAddress& current() const { return paths_[current_].address; }
  void select_next() { current_ = (current_ + 1) % paths_.size(); }
  /// If there are other paths, a path's first connect gets only a part of `full`.
  [[nodiscard]] Duration connect_timeout(Duration full) const;

  /// Records a failure of the current path; a `permanent` one would recur on every try. Returns
  /// false if the path has failed in this way before.
  bool note_failure(const Error& error, bool permanent = false);
  void note_success();
  /// Selects the path for the next try after a failure, and returns how long to wait before it.
  Duration back_off(Errc code, bool was_attached);
  void reset_back_off() { delay_ = {}; }

  /// A path whose shortened timeout has expired does not count as failed.
  [[nodiscard]] bool all_failed() const;
  [[nodiscard]] bool all_failed_permanently() const;
  /// Every path's last failure in one line, if any has failed. The code is that of a target which
  /// answered, if one did.
  [[nodiscard]] std::optional<Error> failures() const;

 private:
  struct Path {
    DiskAddress address;
    std::optional<Error> failure;
    std::uint32_t codes_seen = 0;  // One bit for each.
    bool short_timeout_expired = false;
    bool permanent = false;
  };

  [[nodiscard]] bool shortens_timeout() const { return size() > 1 && !paths_[current_].failure; }

  std::vector<Path> paths_;
  std::size_t current_ = 0;
  std::size_t failed_attempts_ = 0;  // In a row.
  Duration delay_{};
};

}  // namespace farblock::initiator
