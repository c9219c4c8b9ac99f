// Decides whether a write's data travels in its request, or is fetched by the target.
#pragma once

#include <cstddef>
#include <cstdint>

#include "farblock/fabric.h"

namespace farblock::initiator::native {

/// Data in the request saves the round trip of a fetch. With RDMA it also costs a copy at each end,
/// so it pays only while few requests share that round trip. Thread: the queue's.
class InlineWritePolicy {
 public:
  static constexpr std::size_t kMaxDepthOnRdma = 4;

  /// Inlines nothing.
  InlineWritePolicy() = default;
  InlineWritePolicy(const fabric::Limits& limits, bool uses_device) {
    // Without a device, a one-sided target reaches our memory with no round trip.
    if (limits.one_sided && !uses_device) return;
    max_bytes_ = limits.inline_bytes;
    if (limits.one_sided) max_depth_ = kMaxDepthOnRdma;
  }

  /// Call it for each write. `depth` counts the unanswered requests, with this one.
  bool inlines(std::uint64_t size_bytes, std::size_t depth) {
    if (size_bytes > max_bytes_) return false;
    if (depth > max_depth_) {
      // A deep burst begins with this many writes that find the queue shallow.
      writes_to_skip_ = max_depth_;
      return false;
    }
    if (writes_to_skip_ == 0) return true;
    --writes_to_skip_;
    return false;
  }

 private:
  std::size_t max_bytes_ = 0;
  std::size_t max_depth_ = SIZE_MAX;
  std::size_t writes_to_skip_ = 0;
};

}  // namespace farblock::initiator::native
