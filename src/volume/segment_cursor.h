// A position in a request's segments, for copying and for partial transfers.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <span>

namespace farblock::volume {

/// No call may go past the end of the segments.
class SegmentCursor {
 public:
  explicit SegmentCursor(std::span<const iovec> segments) : rest_(segments) { skip(0); }

  /// The segments for the next system call. Valid until the cursor moves.
  std::span<const iovec> next() {
    if (used_bytes_ == 0) return rest_.first(std::min<std::size_t>(rest_.size(), IOV_MAX));
    partial_ = {here(), rest_[0].iov_len - used_bytes_};
    return {&partial_, 1};
  }

  void skip(std::size_t size_bytes) {
    used_bytes_ += size_bytes;
    while (!rest_.empty() && used_bytes_ >= rest_[0].iov_len) {
      used_bytes_ -= rest_[0].iov_len;
      rest_ = rest_.subspan(1);
    }
  }

  void fill_from(std::span<const std::byte> source) {
    while (!source.empty()) {
      const std::span<std::byte> piece = take(source.size());
      std::memcpy(piece.data(), source.data(), piece.size());
      source = source.subspan(piece.size());
    }
  }

  void fill_with_zeros(std::size_t size_bytes) {
    while (size_bytes != 0) {
      const std::span<std::byte> piece = take(size_bytes);
      std::memset(piece.data(), 0, piece.size());
      size_bytes -= piece.size();
    }
  }

  void copy_to(std::span<std::byte> destination) {
    while (!destination.empty()) {
      const std::span<std::byte> piece = take(destination.size());
      std::memcpy(destination.data(), piece.data(), piece.size());
      destination = destination.subspan(piece.size());
    }
  }

 private:
  [[nodiscard]] std::byte* here() const {
    return static_cast<std::byte*>(rest_[0].iov_base) + used_bytes_;
  }

  std::span<std::byte> take(std::size_t max_bytes) {
    const std::span piece(here(), std::min(max_bytes, rest_[0].iov_len - used_bytes_));
    skip(piece.size());
    return piece;
  }

  std::span<const iovec> rest_;
  std::size_t used_bytes_ = 0;  // Of the first of `rest_`.
  iovec partial_{};
};

}  // namespace farblock::volume
