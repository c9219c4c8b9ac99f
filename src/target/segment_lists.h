// The memory in which one session's requests keep their lists of segments, on one worker.
#pragma once

#include <sys/uio.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory_resource>

#include "os/text/units.h"
#include "protocol/native/io.h"

namespace farblock::target {

/// Grows to the most that was in use at once, and is then reused. Thread: its worker's.
class SegmentLists {
 public:
  /// 2,048 requests of 256 segments, or 262,144 of two.
  static constexpr std::size_t kMaxBytes = 16 * kMiB;

  struct List {
    protocol::Segment* segments = nullptr;
    iovec* pieces = nullptr;  ///< As many, for where the segments lie in our memory.
  };

  /// Room for `count` segments, of at most protocol::kMaxSegments. Null at the limit.
  List take(std::size_t count) {
    const std::size_t room = std::bit_ceil(count);
    void*& first_free = first_free_[std::countr_zero(room)];
    void* memory = first_free;
    if (memory != nullptr) {
      std::memcpy(&first_free, memory, sizeof(void*));
    } else if (made_bytes_ + room * kBytesPerSegment <= kMaxBytes) {
      made_bytes_ += room * kBytesPerSegment;
      memory = arena_.allocate(room * kBytesPerSegment);
    } else {
      return {};
    }
    auto* const segments = static_cast<protocol::Segment*>(memory);
    return {segments, reinterpret_cast<iovec*>(segments + room)};
  }

  void give_back(const List& list) {
    const auto room =
        static_cast<std::size_t>(reinterpret_cast<protocol::Segment*>(list.pieces) - list.segments);
    void*& first_free = first_free_[std::countr_zero(room)];
    std::memcpy(static_cast<void*>(list.segments), &first_free, sizeof(void*));
    first_free = list.segments;
  }

 private:
  static constexpr std::size_t kBytesPerSegment = sizeof(protocol::Segment) + sizeof(iovec);

  std::pmr::monotonic_buffer_resource arena_;
  std::size_t made_bytes_ = 0;
  // By the logarithm of their room. Each free list starts with the address of the next.
  std::array<void*, std::bit_width(std::size_t{protocol::kMaxSegments})> first_free_{};
};

}  // namespace farblock::target
