// Finds which ranges of a file hold data, and how much space it takes.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "block/extents.h"
#include "volume/file/file.h"
#include "volume/file/mapped_file.h"

namespace farblock::volume {

/// A device, and a file on a filesystem whose holes cannot be trusted, is all data.
/// Thread: any. Every call but note_new_holes() blocks.
class FileExtents {
 public:
  /// `file` and `mapped`, which may be null, must outlive it.
  FileExtents(const File& file, const MappedFile* mapped);

  /// See Volume::extents(). Errors: kIo if the file is shorter than `min_length_bytes`.
  Result<block::ExtentMap> find(block::Extent range, std::size_t max_extents,
                                std::uint64_t min_length_bytes);
  /// Call it after anything that may have made a hole.
  void note_new_holes() { ++hole_makings_; }

  [[nodiscard]] std::optional<std::uint64_t> used_bytes() const;
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() const;

 private:
  /// Each returns `limit` if there is none before it.
  Result<std::uint64_t> next_data(std::uint64_t offset_bytes, std::uint64_t limit);
  Result<std::uint64_t> next_hole(std::uint64_t offset_bytes, std::uint64_t limit);

  const File& file_;
  const MappedFile* const mapped_;
  const bool has_holes_;
  std::atomic<std::uint64_t> hole_makings_{0};

  // Before Linux 6.12, two seeks at once on one open file of btrfs share their state.
  std::mutex seek_mutex_;
  // What the last SEEK_HOLE crossed, and `hole_makings_` at that time.
  block::Extent last_run_;
  std::uint64_t last_run_makings_ = 0;
};

}  // namespace farblock::volume
