// Checks a request's byte range against a volume.
#pragma once

#include <cstdint>

#include "block/op.h"
#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::block {

/// What a volume allows.
struct Bounds {
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 0;  ///< A power of two.
  bool writable = false;
};

/// Whether the range consists of whole blocks. The block size is a power of two.
constexpr bool is_aligned(std::uint64_t offset_bytes, std::uint64_t length_bytes,
                          std::uint32_t block_size_bytes) {
  return ((offset_bytes | length_bytes) & (block_size_bytes - 1)) == 0;
}

/// A flush always passes. `max_transfer_bytes` limits only reads and writes.
/// Errors, in this order: kReadOnly, kInvalidArgument (not whole blocks, or too long), kOutOfRange.
constexpr Errc check_range(Op op, std::uint64_t offset_bytes, std::uint64_t length_bytes,
                           const Bounds& bounds, std::uint64_t max_transfer_bytes = UINT64_MAX) {
  if (op == Op::kFlush) return Errc::kOk;
  if (changes_volume(op) && !bounds.writable) return Errc::kReadOnly;
  if (!is_aligned(offset_bytes, length_bytes, bounds.block_size_bytes) ||
      (moves_data(op) && length_bytes > max_transfer_bytes)) {
    return Errc::kInvalidArgument;
  }
  return within(offset_bytes, length_bytes, bounds.size_bytes) ? Errc::kOk : Errc::kOutOfRange;
}

}  // namespace farblock::block
