// The storage that receives a copy of a volume.
#pragma once

#include <cstdint>

#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::volume {

/// It has the copy's size from the start, and reads as zeros. Thread: any. Every call may block.
class CopyDestination {
 public:
  virtual ~CopyDestination() = default;

  /// Takes whole blocks. Errors: kNoSpace; kIo.
  virtual Result<> write(std::uint64_t offset_bytes, Bytes data) = 0;
  /// The regular file that holds it, or -1. The caller may write to it, reflink ranges into it,
  /// ask how much space its filesystem has, and truncate it to give the copy up.
  [[nodiscard]] virtual int fd() const { return -1; }
};

}  // namespace farblock::volume
