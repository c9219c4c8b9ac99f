// What a SharedEndpoint's operations must wait for, so that they take effect in posting order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace farblock::fabric::detail {

struct StrictOrder {
  struct Write {
    std::uint64_t region;
    std::uint64_t start_bytes;
    std::uint64_t end_bytes;
  };

  /// Conflicts with every write. No region has this id.
  static constexpr Write kAnywhere{0, 0, UINT64_MAX};

  /// Whether a device could let `next` swap with one of `writes`, or there is no room to note it.
  [[nodiscard]] bool conflicts(const Write& next) const {
    return write_count == writes.size() ||
           std::any_of(writes.begin(), writes.begin() + write_count, [&](const Write& earlier) {
             return earlier.region == kAnywhere.region || next.region == kAnywhere.region ||
                    (earlier.region == next.region && earlier.start_bytes < next.end_bytes &&
                     next.start_bytes < earlier.end_bytes);
           });
  }

  // Sequence numbers, each one past its operation.
  std::uint64_t last_read = 0;
  std::uint64_t last_write = 0;
  /// The writes that may not have landed yet.
  std::array<Write, 64> writes{};
  std::size_t write_count = 0;
};

}  // namespace farblock::fabric::detail
