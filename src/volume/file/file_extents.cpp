// Only SEEK_DATA may say that a range is a hole, since it looks at dirty pages too.
//
// SEEK_HOLE has no limit: in a dense file it walks to the end, and keeps the file's writers out
// meanwhile. So the end of some data is first sought with calls that have one: FIEMAP, or on tmpfs
// mincore(). They can err only by calling zeros data.
#include "volume/file/file_extents.h"

#include <linux/fiemap.h>
#include <linux/magic.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <vector>

#include "block/extent_builder.h"
#include "os/error.h"
#include "os/file.h"

namespace farblock::volume {
namespace {

// After this, an answer covers only what has been found so far.
constexpr Duration kExtentSearchTime = std::chrono::milliseconds(100);

// Not FUSE, whose seeks pass over the kernel's dirty pages; not NFS, whose server may have lost
// writes that the client will send again; and not ZFS, which has called dirty data a hole.
bool reports_true_holes(const File& file) {
  constexpr auto kTrusted =
      std::to_array<std::uint32_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                    F2FS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC});
  return !file.is_device() && std::ranges::count(kTrusted, os::filesystem_type(file.fd())) != 0;
}

// The ranges that a filesystem has written or is about to write, fetched a batch at a time.
class WrittenRanges {
 public:
  explicit WrittenRanges(int fd) : fd_(fd) {}

  // Returns `offset` if it is in none of them. Offsets must rise from call to call.
  std::uint64_t end_of(std::uint64_t offset, std::uint64_t limit) {
    if (offset >= fetched_until_) fetch(offset, limit);
    while (!ranges_.empty() && ranges_.back().stop <= offset) ranges_.pop_back();
    return !ranges_.empty() && ranges_.back().start <= offset ? ranges_.back().stop : offset;
  }

 private:
  struct Range {
    std::uint64_t start;
    std::uint64_t stop;
  };

  void fetch(std::uint64_t offset, std::uint64_t limit) {
    constexpr std::uint32_t kBatch = 256;
    std::vector<std::uint64_t> room((sizeof(fiemap) + kBatch * sizeof(fiemap_extent)) / 8);
    auto* const request = reinterpret_cast<fiemap*>(room.data());
    request->fm_start = offset;
    request->fm_length = limit - offset;
    request->fm_extent_count = kBatch;
    ranges_.clear();
    fetched_until_ = limit;
    if (ioctl(fd_, FS_IOC_FIEMAP, request) != 0) return;
    for (std::uint32_t i = std::min(request->fm_mapped_extents, kBatch); i-- > 0;) {
      const fiemap_extent& found = request->fm_extents[i];
      const Range range{found.fe_logical, found.fe_logical + found.fe_length};
      if (i == kBatch - 1) fetched_until_ = range.stop;
      if ((found.fe_flags & FIEMAP_EXTENT_UNWRITTEN) != 0) continue;
      if (!ranges_.empty() && ranges_.back().start == range.stop) {
        ranges_.back().start = range.start;
      } else {
        ranges_.push_back(range);
      }
    }
  }

  const int fd_;
  std::vector<Range> ranges_;  // The first is at the back.
  std::uint64_t fetched_until_ = 0;
};

// Asking for more than `field` could make the next write store a new time.
std::optional<struct statx> status_of(int fd, unsigned field) {
  struct statx status {};
  if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, field, &status) != 0) return std::nullopt;
  return (status.stx_mask & field) != 0 ? std::optional(status) : std::nullopt;
}

}  // namespace

FileExtents::FileExtents(const File& file, const MappedFile* mapped)
    : file_(file), mapped_(mapped), has_holes_(reports_true_holes(file)) {}

Result<block::ExtentMap> FileExtents::find(block::Extent range, std::size_t max_extents,
                                           std::uint64_t min_length_bytes) {
  const std::uint64_t limit = range.offset_bytes + range.length_bytes;
  if (!has_holes_) return block::ExtentMap{{range}, limit};
  const TimePoint deadline = os::now() + kExtentSearchTime;
  block::ExtentBuilder map(range, file_.info().block_size_bytes, max_extents);
  WrittenRanges written(file_.fd());
  do {
    auto start = next_data(map.position(), limit);
    // A filesystem may look at its blocks and then at its dirty pages, and so miss data that is
    // written back in between, as older ext4 can. A second look finds that among the blocks.
    if (start && *start > map.position()) start = next_data(map.position(), *start);
    FARBLOCK_TRY(start);
    map.add_zeros_until(*start);
    if (map.done()) break;
    std::uint64_t stop =
        mapped_ != nullptr ? mapped_->resident_until(*start, limit) : written.end_of(*start, limit);
    if (stop <= *start) FARBLOCK_TRY(assign(stop, next_hole(*start, limit)));
    // A discard may have come between the two seeks.
    map.add_data(*start, std::max(stop, *start + 1));
  } while (!map.done() && os::now() < deadline);

  // What another process has cut off looks like a hole.
  const auto status = status_of(file_.fd(), STATX_SIZE);
  if (!status) return fail_errno("cannot measure its file");
  if (status->stx_size < min_length_bytes) {
    return fail(Errc::kIo, "another process has shortened its file");
  }
  return map.take();
}

// Nothing else uses the descriptor's position, so these two may move it.
Result<std::uint64_t> FileExtents::next_data(std::uint64_t offset_bytes, std::uint64_t limit) {
  const std::lock_guard lock(seek_mutex_);
  const off_t found = lseek(file_.fd(), static_cast<off_t>(offset_bytes), SEEK_DATA);
  if (found >= 0) return std::min<std::uint64_t>(found, limit);
  if (errno == ENXIO) return limit;
  return fail_errno("cannot find the data in its file");
}

Result<std::uint64_t> FileExtents::next_hole(std::uint64_t offset_bytes, std::uint64_t limit) {
  const std::lock_guard lock(seek_mutex_);
  const std::uint64_t makings = hole_makings_;
  if (makings != last_run_makings_ || offset_bytes < last_run_.offset_bytes ||
      offset_bytes - last_run_.offset_bytes >= last_run_.length_bytes) {
    const off_t found = lseek(file_.fd(), static_cast<off_t>(offset_bytes), SEEK_HOLE);
    if (found < 0 && errno == ENXIO) return limit;
    if (found < 0) return fail_errno("cannot find the holes in its file");
    last_run_ = {offset_bytes, found - offset_bytes};
    last_run_makings_ = makings;
  }
  return std::min(last_run_.offset_bytes + last_run_.length_bytes, limit);
}

std::optional<std::uint64_t> FileExtents::used_bytes() const {
  const auto status = file_.is_device() ? std::nullopt : status_of(file_.fd(), STATX_BLOCKS);
  return status ? std::optional<std::uint64_t>(status->stx_blocks * 512) : std::nullopt;
}

std::optional<std::uint64_t> FileExtents::free_bytes() const {
  struct statvfs space {};
  // A filesystem with no limit, such as ramfs, states a size of 0.
  if (file_.is_device() || fstatvfs(file_.fd(), &space) != 0 || space.f_blocks == 0) {
    return std::nullopt;
  }
  return std::uint64_t{space.f_bavail} * space.f_frsize;
}

}  // namespace farblock::volume
