// Detects whether a file is written while it is being copied.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "farblock/disk.h"
#include "os/fd.h"

namespace farblock::tools {

/// A changed modification time proves a write. An unchanged one proves nothing: it is coarse, and
/// a write through a mapping may not move it. The answer is "no" only for a file that had no writer
/// at the start and has not been opened since.
class WriteDetector {
 public:
  /// `fd` is a regular file or a block device, read-only, and outlives the detector.
  explicit WriteDetector(int fd);

  /// Whether the file was written since construction. `size_bytes` is the size that the copy used.
  [[nodiscard]] Written written(std::uint64_t size_bytes) const;
  /// Returns false for a device or a network filesystem, and if the kernel cannot tell.
  [[nodiscard]] bool sees_all_writers() const { return had_writer_.has_value(); }

 private:
  using Time = std::pair<std::int64_t, std::uint32_t>;  // Seconds and nanoseconds.

  int fd_;
  std::optional<Time> modified_;  // Of a regular file.
  os::Fd opens_;                  // Readable once the file has been opened or changed.
  std::optional<bool> had_writer_;
};

}  // namespace farblock::tools
