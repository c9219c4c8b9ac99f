#include "export/snapshot/reflinks.h"

#include <linux/fiemap.h>
#include <linux/magic.h>

#include <array>

#include "os/error.h"
#include "os/file.h"

namespace farblock::exports::snapshots {
namespace {

constexpr unsigned kExtentsPerPiece = 32;
// One extent can have thousands of reference counts, which no call reveals.
constexpr std::uint64_t kMaxPieceBytes = 64 * kMiB;
constexpr std::uint64_t kMinPieceBytes = kMiB;
constexpr Duration kSlowPiece = std::chrono::milliseconds(8);

// btrfs refuses a reflink between a file with checksums and one without (chattr +C), and changes
// that flag only on an empty file.
bool match_checksums(int source_fd, int fd) {
  int wanted = 0;
  int flags = 0;
  struct stat status {};
  if (ioctl(source_fd, FS_IOC_GETFLAGS, &wanted) != 0 || ioctl(fd, FS_IOC_GETFLAGS, &flags) != 0 ||
      ((wanted ^ flags) & FS_NOCOW_FL) == 0 || fstat(fd, &status) != 0 || ftruncate(fd, 0) != 0) {
    return true;
  }
  flags ^= FS_NOCOW_FL;
  ioctl(fd, FS_IOC_SETFLAGS, &flags);
  return ftruncate(fd, status.st_size) == 0;
}

}  // namespace

// See btrfs_remap_file_range_prep() in Linux.
bool reflinks_flush_whole_file(int fd) { return os::filesystem_type(fd) == BTRFS_SUPER_MAGIC; }

// Other filesystems with reflinks, such as NFS, sync the whole file in each call.
std::optional<Reflinker> Reflinker::create(int source_fd, CopyFile& file,
                                           std::uint64_t size_bytes) {
  struct statfs filesystem {};
  struct stat status {};
  if (filesystem_of(file.fd()) != filesystem_of(source_fd) ||
      fstatfs(source_fd, &filesystem) != 0 || fstat(source_fd, &status) != 0) {
    return std::nullopt;
  }
  const Reflinker made(source_fd, file, filesystem.f_bsize,
                       std::min<std::uint64_t>(status.st_size, size_bytes));
  const std::uint32_t type = os::filesystem_type(source_fd);
  if (type == XFS_SUPER_MAGIC && made.works()) return made;
  if (type != BTRFS_SUPER_MAGIC) return std::nullopt;
  // A file that could not get its length back fails the snapshot at its first write.
  if (!match_checksums(source_fd, file.fd())) file.give_up();
  return made;
}

// A length of zero means "up to the end", so from there it takes nothing. If the file has just
// grown, the odd destination makes the call fail.
bool Reflinker::works() const {
  struct stat status {};
  if (fstat(source_fd_, &status) != 0) return false;
  file_clone_range nothing{source_fd_, static_cast<std::uint64_t>(status.st_size), 0, 1};
  return TEMP_FAILURE_RETRY(ioctl(file_->fd(), FICLONERANGE, &nothing)) == 0;
}

// The map only sizes the piece. What it leaves out is reflinked all the same.
Range Reflinker::first_piece(Range range, std::uint64_t unit_bytes) const {
  if (range.size() <= unit_bytes) return range;
  alignas(fiemap) std::array<std::byte, sizeof(fiemap) + kExtentsPerPiece * sizeof(fiemap_extent)>
      memory{};
  auto* const map = reinterpret_cast<fiemap*>(memory.data());
  map->fm_start = range.begin;
  map->fm_length = range.size();
  map->fm_extent_count = kExtentsPerPiece;
  if (ioctl(source_fd_, FS_IOC_FIEMAP, map) != 0) return range.first(kMinPieceBytes);
  if (map->fm_mapped_extents == 0) return range;
  const fiemap_extent* const extents = map->fm_extents;
  std::uint64_t end = std::max<std::uint64_t>(extents[0].fe_logical, range.begin) + piece_bytes_;
  if (map->fm_mapped_extents == kExtentsPerPiece) {
    end = std::min<std::uint64_t>(end, extents[kExtentsPerPiece - 1].fe_logical);
  }
  return range.within({0, std::max(round_down(end, unit_bytes), range.begin + unit_bytes)});
}

Result<> Reflinker::reflink(Range piece) {
  const TimePoint began = os::now();
  FARBLOCK_TRY(file_->reflink(source_fd_, piece));
  const Duration took = os::now() - began;
  if (took > kSlowPiece) {
    piece_bytes_ = std::max(piece_bytes_ / 2, kMinPieceBytes);
  } else if (took < kSlowPiece / 2 && piece.size() >= piece_bytes_) {
    piece_bytes_ = std::min(piece_bytes_ * 2, kMaxPieceBytes);
  }
  return {};
}

}  // namespace farblock::exports::snapshots
