// When one client's flush has to fail, because writes that it had not flushed may be lost.
#pragma once

#include <algorithm>
#include <cstdint>

namespace farblock::block {

/// Flushes are numbered in the order in which they began, from 2. Thread: one at a time.
class FlushRule {
 public:
  /// A write has ended. No flush that has begun already makes it durable.
  void note_write() { written_after_ = last_begun_; }
  /// The cache may have dropped whatever was not flushed.
  void note_cache_lost() { lost_ = lost_ || unflushed(); }
  /// Makes the next flush fail.
  void note_loss() { lost_ = true; }

  std::uint64_t begin_flush() { return ++last_begun_; }
  /// Returns whether the client has to be told of a loss.
  bool end_flush(std::uint64_t number, bool succeeded) {
    if (lost_) fail_flushes_through_ = last_begun_;
    if (lost_ || succeeded) note_flushed(number);
    lost_ = false;
    return number <= fail_flushes_through_;
  }
  /// In place of end_flush(), for a successful flush whose result the client does not see.
  void note_flushed(std::uint64_t number) { last_flushed_ = std::max(last_flushed_, number); }

  [[nodiscard]] bool unflushed() const { return written_after_ >= last_flushed_; }
  [[nodiscard]] bool lost() const { return lost_; }

 private:
  std::uint64_t last_begun_ = 1;
  std::uint64_t written_after_ = 0;  // The last write ended after this flush began.
  std::uint64_t last_flushed_ = 1;
  std::uint64_t fail_flushes_through_ = 0;  // These flushes began before a loss was reported.
  bool lost_ = false;
};

}  // namespace farblock::block
