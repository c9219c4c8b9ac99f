// One range of a batch.
#pragma once

#include <cstdint>

namespace farblock::python {

struct Range {
  std::uint64_t remote_bytes;  ///< The offset in the volume or in the peer's region.
  std::uint64_t local_bytes;   ///< The offset in the buffer.
  std::uint64_t size_bytes;
};

}  // namespace farblock::python
