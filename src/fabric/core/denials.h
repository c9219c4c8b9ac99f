// What an operation on a withdrawn region means for those after it.
//
// They go on, but for the few whose success would speak for the one that failed: a flush for the
// writes before it, an atomic write for the writes and flushes before it, and a read for the silent
// reads before it. Operations are named by their sequence numbers, and reported in that order.
#pragma once

#include <cstdint>
#include <utility>

namespace farblock::fabric::detail {

class Denials {
 public:
  /// Whether there has ever been one. Until then nothing here has work to do.
  [[nodiscard]] bool any() const { return any_; }
  void note() { any_ = true; }

  // Whether an operation fails, as it is reported. `denied`: it has failed by itself. `next_post`
  // is the number of the first one whose caller can know of this report.

  bool fails_read(bool denied, bool silent) {
    if (!silent) return std::exchange(silent_read_failed_, false) || denied;
    silent_read_failed_ = silent_read_failed_ || denied;
    return denied;
  }

  bool fails_write(bool denied, bool silent, std::uint64_t next_post) {
    if (!denied) return false;
    flushes_fail_before_ = atomics_fail_before_ = next_post;
    silent_write_failed_ = silent_write_failed_ || silent;
    return true;
  }

  bool fails_flush(bool denied, bool silent, std::uint64_t sequence, std::uint64_t next_post) {
    if (!denied && sequence >= flushes_fail_before_ && !silent_write_failed_ &&
        !silent_read_failed_) {
      return false;
    }
    // One that only passes a failure on must not prolong it, or overlapping flushes never recover.
    if (denied) flushes_fail_before_ = next_post;
    atomics_fail_before_ = next_post;
    silent_read_failed_ = false;
    silent_write_failed_ = silent;
    return true;
  }

  /// Asked before an atomic write starts, when all earlier operations have been reported.
  [[nodiscard]] bool stops_atomic_write(std::uint64_t sequence) const {
    return sequence < atomics_fail_before_ || silent_write_failed_ || owner_dropped_write;
  }

  /// The owner has said so, and will say it again in its answer to the next flush.
  bool owner_dropped_write = false;

 private:
  bool any_ = false;
  bool silent_write_failed_ = false;
  bool silent_read_failed_ = false;
  std::uint64_t flushes_fail_before_ = 0;
  std::uint64_t atomics_fail_before_ = 0;
};

}  // namespace farblock::fabric::detail
