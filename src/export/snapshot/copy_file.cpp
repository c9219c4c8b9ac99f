#include "export/snapshot/copy_file.h"

#include <sys/statvfs.h>

#include <tuple>

#include "export/snapshot/zeros.h"
#include "os/file.h"
#include "os/host.h"
#include "os/process/cgroup.h"
#include "os/text/units.h"

namespace farblock::exports::snapshots {
namespace {

struct Space {
  std::uint64_t free_bytes;
  std::uint64_t reserve_bytes;
};

std::optional<Space> space_of(int fd) {
  struct statvfs status {};
  if (fstatvfs(fd, &status) != 0 || status.f_blocks == 0) return std::nullopt;
  return Space{status.f_bavail * status.f_frsize,
               std::min<std::uint64_t>(status.f_blocks * status.f_frsize / 32, kGiB)};
}

// Linux starts to write back by itself at a tenth of the memory.
std::uint64_t dirty_limit_bytes() {
  const std::uint64_t memory_bytes =
      std::min(os::host_memory_bytes(), os::cgroup_memory_limit_bytes().value_or(UINT64_MAX));
  return std::clamp(memory_bytes / 32, 4 * kMiB, kGiB);
}

}  // namespace

CopyFile::CopyFile(int fd, std::string place)
    : fd_(fd), place_(std::move(place)), loan_(filesystem_of(fd), [this] {
        recalled_ = true;
        give_up();
      }) {}

std::optional<std::uint64_t> CopyFile::room_bytes() const {
  const auto space = space_of(fd_);
  if (!space) return std::nullopt;
  return space->free_bytes - std::min(space->free_bytes, space->reserve_bytes);
}

Result<> CopyFile::check_room(std::uint64_t wanted_bytes) const {
  FARBLOCK_TRY(check_intact());
  const auto space = space_of(fd_);
  if (!space || space->free_bytes >= space->reserve_bytes + wanted_bytes) return {};
  return fail(Errc::kNoSpace,
              "no space left in {}: a snapshot leaves {} there for the volumes' own writes; free "
              "some space and try again",
              place_, format_size(space->reserve_bytes));
}

Result<> CopyFile::check_intact() const {
  if (!recalled_) return {};
  return fail(Errc::kNoSpace,
              "no space left in {}: a volume's writer needed what the snapshot had taken; free "
              "some space and try again",
              place_);
}

Result<> CopyFile::write(std::uint64_t offset_bytes, Bytes data) {
  return for_each_data_run(data, 4 * kKiB, [&](std::size_t at, Bytes run) -> Result<> {
    const std::lock_guard lock(mutex_);
    if (given_up_) return fail(error_of(ECANCELED));
    loan_.note_taken();
    while (!run.empty()) {
      const ssize_t done = pwrite(fd_, run.data(), run.size(), offset_bytes + at);
      if (done < 0 && errno == EINTR) continue;
      if (done <= 0) return fail(error_of(done < 0 ? errno : EIO));
      run = run.subspan(done);
      at += done;
    }
    return {};
  });
}

Result<> CopyFile::reflink(int source_fd, Range range) {
  const std::lock_guard lock(mutex_);
  if (given_up_) return fail(error_of(ECANCELED));
  loan_.note_taken();
  file_clone_range request{source_fd, range.begin, range.size(), range.begin};
  if (TEMP_FAILURE_RETRY(ioctl(fd_, FICLONERANGE, &request)) == 0) return {};
  return fail(error_of(errno));
}

void CopyFile::give_up() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(given_up_, true)) return;
  // After a failure, too, there is nothing more for a writer to wait for.
  std::ignore = TEMP_FAILURE_RETRY(ftruncate(fd_, 0));
  loan_.note_returned();
}

Result<> CopyFile::keep() {
  loan_.end();
  return check_intact();
}

Error CopyFile::error_of(int number) const {
  if (const Result<> intact = check_intact(); !intact) return intact.error();
  if (number == ENOSPC || number == EDQUOT) {
    return make_error(Errc::kNoSpace, "no space left in {}; free some space and try again", place_);
  }
  return make_error(Errc::kIo, "cannot write the snapshot's blocks to {}: {}", place_,
                    errno_error(number).message);
}

Result<> WriteBehind::pass(Range range) {
  constexpr std::uint64_t kWindowBytes = 4 * kMiB;
  passed_bytes_ += range.size();
  if (passed_bytes_ < kWindowBytes) return {};
  passed_bytes_ = 0;
  const Range earlier = std::exchange(in_flight_, {in_flight_.end, range.end});
  // This takes a failed write-back from the owner's sync of the same descriptor, so it must fail.
  if (sync_file_range(fd_, in_flight_.begin, in_flight_.size(), SYNC_FILE_RANGE_WRITE) == 0 &&
      (earlier.empty() ||
       sync_file_range(fd_, earlier.begin, earlier.size(), SYNC_FILE_RANGE_WAIT_BEFORE) == 0)) {
    return {};
  }
  return errno == ENOSYS ? Result<>() : fail_errno("cannot write the snapshot to its disk");
}

DirtyLimit::DirtyLimit(int fd) : fd_(fd), limit_bytes_(dirty_limit_bytes()) {}

void DirtyLimit::note(Range range) {
  dirty_.push_back(range);
  dirty_bytes_ += range.size();
  while (dirty_bytes_ > limit_bytes_) {
    const Range oldest = dirty_.front();
    dirty_.pop_front();
    dirty_bytes_ -= oldest.size();
    // A failure stays with the file, for whoever syncs or checks it.
    sync_file_range(fd_, oldest.begin, oldest.size(), SYNC_FILE_RANGE_WRITE);
  }
}

}  // namespace farblock::exports::snapshots
