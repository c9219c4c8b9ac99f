// How fast all clients together may use a volume.
#pragma once

#include <cstdint>

namespace farblock::block {

/// Zero means no limit.
struct Limits {
  std::uint64_t iops = 0;
  std::uint64_t bytes_per_second = 0;

  bool operator==(const Limits&) const = default;
};

}  // namespace farblock::block
