// What a descriptor chain asks of a block device.
#pragma once

#include <cstdint>

#include "virtio/blk/blk.h"
#include "virtio/ring/chain.h"

namespace farblock::virtio::blk {

/// The longest read or write whose length the used ring can report.
inline constexpr std::uint64_t kMaxTransferBytes = UINT32_MAX - 1;
/// Of a discard or a write-zeroes, which have one range each.
inline constexpr std::uint32_t kMaxRangeSectors = 1U << 21;

struct Request {
  /// `chain` must outlive the request's `data`.
  static Request parse(const Chain& chain);

  Type type = static_cast<Type>(UINT32_MAX);  ///< None, unless there is a header.
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;  ///< Not yet checked against the block size or the capacity.
  bool unmap = false;
  Extents data;
  /// Why the request must be answered with `verdict`, and not carried out; null if it is sound.
  const char* fault = nullptr;
  Status verdict = Status::kIoError;
};

}  // namespace farblock::virtio::blk
