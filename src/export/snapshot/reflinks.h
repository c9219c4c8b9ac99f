// Where reflinks work, and how much of a file one call may take without pausing its writer.
#pragma once

#include "export/snapshot/copy_file.h"
#include "os/clock.h"
#include "os/text/units.h"

namespace farblock::exports::snapshots {

/// Whether a reflink of any range of the file first writes back all of its dirty pages.
bool reflinks_flush_whole_file(int fd);

/// A reflink locks both files for a time that grows with the extents and the dirty pages of its
/// range. This class cuts a range into pieces of a few milliseconds. Thread: one. It blocks.
class Reflinker {
 public:
  /// Returns nothing unless both files are on XFS or btrfs, and reflinks between them may work.
  /// `file` must hold no data yet. The pieces are whole units, which are powers of two.
  static std::optional<Reflinker> create(int source_fd, CopyFile& file, std::uint64_t size_bytes);

  /// Tries one, which changes nothing. It may flush the source, so create() does not on btrfs.
  [[nodiscard]] bool works() const;
  /// The filesystem's block size. No unit may be smaller.
  [[nodiscard]] std::uint64_t block_bytes() const { return block_bytes_; }
  /// The end of the last whole unit that the source's file has. The rest must be copied.
  [[nodiscard]] std::uint64_t end_bytes(std::uint64_t unit_bytes) const {
    return round_down(length_bytes_, unit_bytes);
  }

  /// The start of `range`, which is whole units, that one call should take.
  [[nodiscard]] Range first_piece(Range range, std::uint64_t unit_bytes) const;
  Result<> reflink(Range piece);

 private:
  Reflinker(int source_fd, CopyFile& file, std::uint64_t block_bytes, std::uint64_t length_bytes)
      : source_fd_(source_fd),
        file_(&file),
        block_bytes_(block_bytes),
        length_bytes_(length_bytes) {}

  int source_fd_;
  CopyFile* file_;
  std::uint64_t block_bytes_;
  std::uint64_t length_bytes_;
  std::uint64_t piece_bytes_ = 4 * kMiB;  // Follows the time that the last pieces took.
};

}  // namespace farblock::exports::snapshots
