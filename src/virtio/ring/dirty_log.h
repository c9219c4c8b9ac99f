// The bitmap from which a migrating front end learns which guest pages were written.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "os/memory/mapping.h"

namespace farblock::virtio {

/// Thread: any.
class DirtyLog {
 public:
  static constexpr std::uint64_t kPageBytes = 4096;

  explicit DirtyLog(os::Mapping bitmap) : bitmap_(std::move(bitmap)) {}

  [[nodiscard]] const os::Mapping& mapping() const { return bitmap_; }

  /// Call it after the write. Pages beyond the bitmap are ignored.
  void mark(std::uint64_t guest_address, std::uint64_t size_bytes) const {
    auto* bits = reinterpret_cast<std::uint8_t*>(bitmap_.data());
    const std::uint64_t last = (guest_address + size_bytes - 1) / kPageBytes;
    // A line of the bitmap covers 2 MiB, so several workers mark it, and each marks its ring again
    // and again. A bit that is still set after this fence is cleared later, and the front end then
    // copies the page with our write in it.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (auto page = guest_address / kPageBytes; page <= last && page / 8 < bitmap_.size();
         ++page) {
      const unsigned bit = 1U << page % 8;
      if ((__atomic_load_n(bits + page / 8, __ATOMIC_RELAXED) & bit) != 0) continue;
      __atomic_fetch_or(bits + page / 8, bit, __ATOMIC_RELEASE);
    }
  }

 private:
  os::Mapping bitmap_;
};

}  // namespace farblock::virtio
