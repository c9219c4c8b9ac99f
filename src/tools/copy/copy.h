// The work of `farblock copy`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "farblock/disk.h"

namespace farblock::tools {

struct CopyProgress {
  std::uint64_t done_bytes = 0;
  std::uint64_t read_bytes = 0;  ///< The part of `done_bytes` that was not in the source's holes.
  std::optional<std::uint64_t> total_bytes;  ///< A pipe has none.
};

struct CopyOptions {
  /// Each is a disk's address, the path of a file or a device, or "-" for a standard stream.
  std::string source;
  std::string destination;
  /// Applies to both sides, but only the destination is opened for writing. Warnings go to its log.
  DiskOptions disk;
  /// Copy a file that looks like a virtual machine's image or a compressed file as it is.
  bool raw = false;
  /// Take no snapshot of a volume, and succeed even if the source is written during the copy.
  bool allow_inconsistent = false;
  /// Write over a destination file, in place of replacing it with a new one at the end.
  bool in_place = false;
  /// Called often, on the caller's thread. The counts restart from zero if the source has to be
  /// read a second time.
  std::function<void(const CopyProgress&)> progress;
};

/// Copies all of the source to the start of the destination, and makes it durable. A destination
/// file is replaced as a whole; the rest of a disk or a device stays as it was.
/// Errors: kNoSpace if the source does not fit, before any write unless the source is a pipe;
///   kUnsupported if it is not raw; kBusy if it was written meanwhile and had no snapshot. The
///   message of a failure in mid-copy says how much was written.
Result<> copy(const CopyOptions& options);

}  // namespace farblock::tools
