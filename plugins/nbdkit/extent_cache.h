// Says which ranges of an export hold data, with few round trips to the target.
#pragma once

#include <farblock/disk.h>

#include <cstdint>
#include <memory>
#include <mutex>

#include "byte_disk.h"
#include "consistent_reader.h"

namespace farblock::nbd {

/// NBD clients ask for 4 GiB at most, and QEMU for one extent at a time. So this asks the target
/// for the whole rest of the disk, and keeps the answer for as long as it is sure to be true: on an
/// export that shows one state, and on one that holds the claim until it changes the volume.
/// Thread: any; every call blocks.
class ExtentCache {
 public:
  /// `reader` is null if reads are not checked. Both must outlive it.
  ExtentCache(ByteDisk& disk, ConsistentReader* reader) : disk_(disk), reader_(reader) {}

  /// The result describes the byte at `offset_bytes`, and may reach beyond both ends of the range.
  /// It takes in every change that had ended before the call.
  Result<std::shared_ptr<const ExtentMap>> find(std::uint64_t offset_bytes,
                                                std::uint64_t size_bytes);

 private:
  ByteDisk& disk_;
  ConsistentReader* const reader_;
  std::mutex mutex_;
  std::shared_ptr<const ExtentMap> kept_;
  std::uint64_t kept_from_bytes_ = 0;
  std::uint64_t changes_ = 0;  // ByteDisk::changes() at the start of the last call.
};

}  // namespace farblock::nbd
