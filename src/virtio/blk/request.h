// A virtio-blk request, as parsed from a descriptor chain.
#pragma once

#include <cstdint>

#include "block/op.h"
#include "virtio/blk/blk.h"
#include "virtio/ring/chain.h"

namespace farblock::virtio::blk {

/// The longest read or write whose length the used ring can report.
inline constexpr std::uint64_t kMaxTransferBytes = UINT32_MAX - 1;
/// The longest range of a discard or a write-zeroes. Each has exactly one range.
inline constexpr std::uint32_t kMaxRangeSectors = 1U << 21;

struct Request {
  /// `chain` must outlive the request's `data`.
  static Request parse(const Chain& chain);

  Type type = static_cast<Type>(UINT32_MAX);  ///< Unknown if the chain has no header.
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;     ///< Not yet checked against the block size or the capacity.
  block::Op op = block::Op::kRead;  ///< Has no meaning for Type::kGetSerial.
  bool unmap = false;
  block::ScatterList data;
  /// Why the request is invalid, and must fail with `fault_code`. Null if it is valid.
  const char* fault = nullptr;
  Errc fault_code = Errc::kInvalidArgument;
};

}  // namespace farblock::virtio::blk
