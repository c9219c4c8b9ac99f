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

namespace farblock::target::native {

/// It grows to the most that was in use at once, and is then reused. Thread: the worker's.
class SegmentLists {
 public:
  /// Enough for 2,048 requests of 256 segments, or 262,144 of two.
  static constexpr std::size_t kMaxBytes = 16 * kMiB;

  struct List {
    protocol::Segment* remote = nullptr;
    iovec* local = nullptr;  ///< As many entries, for the segments' addresses in this process.
  };

  /// `count` is at most protocol::kMaxSegments. Returns null pointers at the limit.
  List allocate(std::size_t count) {
    const std::size_t capacity = std::bit_ceil(count);
    void*& first_free = first_free_[std::countr_zero(capacity)];
    void* memory = first_free;
    if (memory != nullptr) {
      std::memcpy(&first_free, memory, sizeof(void*));
    } else if (allocated_bytes_ + capacity * kBytesPerSegment <= kMaxBytes) {
      allocated_bytes_ += capacity * kBytesPerSegment;
      memory = arena_.allocate(capacity * kBytesPerSegment);
    } else {
      return {};
    }
    auto* const remote = static_cast<protocol::Segment*>(memory);
    return {remote, reinterpret_cast<iovec*>(remote + capacity)};
  }

  void free(const List& list) {
    const std::size_t capacity = reinterpret_cast<protocol::Segment*>(list.local) - list.remote;
    void*& first_free = first_free_[std::countr_zero(capacity)];
    std::memcpy(static_cast<void*>(list.remote), &first_free, sizeof(void*));
    first_free = list.remote;
  }

 private:
  static constexpr std::size_t kBytesPerSegment = sizeof(protocol::Segment) + sizeof(iovec);

  std::pmr::monotonic_buffer_resource arena_;
  std::size_t allocated_bytes_ = 0;
  // Indexed by the logarithm of the capacity. A free list starts with the address of the next.
  std::array<void*, std::bit_width(std::size_t{protocol::kMaxSegments})> first_free_{};
};

}  // namespace farblock::target::native
