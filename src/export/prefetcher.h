// Loads a volume's bytes into the processor's cache, ahead of the requests that will copy them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "os/bytes.h"
#include "os/memory/cache.h"
#include "volume/volume.h"

namespace farblock::exports {

struct Prefetcher {
  // Found by measurement. More only waits for memory, as the processor's own prefetcher does.
  static constexpr std::size_t kBytes = 1024;
  static constexpr std::size_t kBytesAfterCopy = 2048;

  [[nodiscard]] bool is_on() const { return !volume_bytes.empty(); }

  /// Touches the pages of a whole batch at once, so that the misses in the page tables overlap.
  template <typename Slot>
  void touch_pages(const Slot* request, unsigned count) const {
    for (; count > 0 && request != nullptr; --count) {
      const std::uint64_t offset_bytes = request->offset_bytes;
      if (offset_bytes < volume_bytes.size()) os::prefetch_line(&volume_bytes[offset_bytes]);
      request = request->next_in_list;
    }
  }

  void load_start(const volume::Request& request, std::size_t max_bytes) const {
    const std::size_t size_bytes = std::min<std::uint64_t>(request.length_bytes, max_bytes);
    if (within(request.offset_bytes, size_bytes, volume_bytes.size())) {
      os::prefetch_range(volume_bytes.data() + request.offset_bytes, size_bytes);
    }
  }

  Bytes volume_bytes;  ///< Empty unless this thread copies them.
};

}  // namespace farblock::exports
