// The work of `farblock copy`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "farblock/disk.h"

namespace farblock::tools {

struct CopyOptions {
  /// Each is a disk's address, the path of a file or a device, or "-" for a standard stream.
  std::string source;
  std::string destination;
  /// Applies to both sides, but only the destination is opened for writing. Warnings go to its log.
  DiskOptions disk;
  /// Copy a file that looks like a virtual machine's image or a compressed file as it is.
  bool raw = false;
  /// Succeed even if the source is written during the copy.
  bool allow_inconsistent = false;
  /// Write over a destination file, in place of replacing it with a new one at the end.
  bool in_place = false;
  /// Called often, on the caller's thread. A pipe has no total. The count restarts from zero if the
  /// source has to be read a second time.
  std::function<void(std::uint64_t done_bytes, std::optional<std::uint64_t> total_bytes)> progress;
};

/// Copies all of the source to the start of the destination, and makes it durable. A destination
/// file is replaced as a whole; the rest of a disk or a device stays as it was.
/// Errors: kNoSpace if the source does not fit, before any write unless the source is a pipe;
///   kUnsupported if it is not raw; kBusy if it was written meanwhile. The message of a failure in
///   mid-copy says how much was written.
Result<> copy(const CopyOptions& options);

}  // namespace farblock::tools
