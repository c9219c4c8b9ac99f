// Makes all reads see one state of a volume, or fail.
#pragma once

#include <farblock/disk.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "byte_disk.h"

namespace farblock::nbd {

/// An NBD client learns of trouble only from a request that fails. So each read is checked before
/// it is answered: the volume must not have been written since before the first.
///
/// If the server cannot tell, the first read takes a checksum of every part of the volume, and each
/// read is compared with those. Two equal passes show the content at the moment between them.
/// Thread: any; every call blocks.
class ConsistentReader {
 public:
  explicit ConsistentReader(ByteDisk& disk) : disk_(disk) {}

  /// Errors: kBusy if the volume has been written, or may have been; those of the disk.
  Result<> read(std::uint64_t offset_bytes, std::span<std::byte> data);
  /// As Disk::extents(), for the state that the reads show. A client does not read a hole, so all
  /// is data unless the volume is known to be in that state.
  Result<ExtentMap> extents(std::uint64_t offset_bytes, std::uint64_t size_bytes);

 private:
  Result<> take_first_mark();
  Result<> begin();
  Result<> take_checksums();
  Result<> read_and_compare(std::uint64_t offset_bytes, std::span<std::byte> data);
  Result<> confirm_unwritten();
  /// Returns the checksum of the part with which `data` starts.
  [[nodiscard]] std::uint64_t checksum(std::span<const std::byte> data) const;

  ByteDisk& disk_;
  std::mutex mutex_;
  // Constant once take_first_mark() has succeeded.
  bool marked_ = false;
  bool has_marks_ = false;  // The server can tell whether the volume was written.
  WriteMark first_mark_;
  // Set before `begun_`, and constant from then on.
  std::uint64_t seed_ = 0;
  std::uint64_t part_bytes_ = 0;
  std::uint64_t summed_bytes_ = 0;
  std::vector<std::uint64_t> checksums_;  // Empty if the server has write marks.
  std::atomic<bool> begun_ = false;

  std::atomic<std::uint64_t> marks_started_ = 0;
  std::uint64_t last_mark_ = 0;  // The number of the last one that was taken.
  Written written_ = Written::kNo;
};

}  // namespace farblock::nbd
