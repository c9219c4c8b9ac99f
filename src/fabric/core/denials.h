// Decides which later operations fail after one has been denied for a withdrawn region.
//
// Most go on. Those fail whose success would imply that of the denied one: a flush after a write,
// any atomic after a write or flush, and a read after a silent read. Operations are identified by
// their sequence numbers, and reported in that order.
#pragma once

#include <cstdint>
#include <utility>

namespace farblock::fabric::detail {

class Denials {
 public:
  /// Whether any operation has been denied. Until then the other calls can be skipped.
  [[nodiscard]] bool any() const { return any_; }
  void note() { any_ = true; }

  // Called as an operation is reported; they return whether it fails. `denied` means that it was
  // denied itself. `next_post` is the first operation whose caller can have seen this report.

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

  /// For a compare-and-swap or fetch-and-add. Only a silent one affects others: if its failure
  /// failed those posted meanwhile, a stream of overlapping ones would never pass again.
  bool fails_atomic(bool denied, bool silent) {
    silent_write_failed_ = silent_write_failed_ || (denied && silent);
    return denied;
  }

  bool fails_flush(bool denied, bool silent, std::uint64_t sequence, std::uint64_t next_post) {
    if (!denied && sequence >= flushes_fail_before_ && !silent_write_failed_ &&
        !silent_read_failed_) {
      return false;
    }
    // A flush that only passes a failure on must not prolong it, or overlapping ones never pass.
    if (denied) flushes_fail_before_ = next_post;
    atomics_fail_before_ = next_post;
    silent_read_failed_ = false;
    silent_write_failed_ = silent;
    return true;
  }

  /// Asked before any atomic starts, when all earlier denials have been reported.
  [[nodiscard]] bool stops_atomic_write(std::uint64_t sequence) const {
    return sequence < atomics_fail_before_ || silent_write_failed_ || owner_dropped_write;
  }

  /// The owner has reported a dropped write, and will deny the next flush.
  bool owner_dropped_write = false;

 private:
  bool any_ = false;
  bool silent_write_failed_ = false;
  bool silent_read_failed_ = false;
  std::uint64_t flushes_fail_before_ = 0;
  std::uint64_t atomics_fail_before_ = 0;
};

}  // namespace farblock::fabric::detail
