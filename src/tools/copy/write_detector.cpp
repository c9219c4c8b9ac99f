// Combines modification times, inotify and leases.
#include "tools/copy/write_detector.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "os/file.h"
#include "tools/copy/open_file.h"

namespace farblock::tools {
namespace {

/// Returns nothing for a device. On a network filesystem it asks the server.
std::optional<struct statx> status_of_regular_file(int fd) {
  struct statx status {};
  const bool known = statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC,
                           STATX_TYPE | STATX_MTIME | STATX_SIZE, &status) == 0;
  return known && S_ISREG(status.stx_mode) ? std::optional(status) : std::nullopt;
}

}  // namespace

WriteDetector::WriteDetector(int fd) : fd_(fd) {
  const auto status = status_of_regular_file(fd);
  if (!status) return;
  modified_ = {status->stx_mtime.tv_sec, status->stx_mtime.tv_nsec};
  // inotify starts before the lease is tried, so that no writer can come unseen between the two.
  opens_.reset(inotify_init1(IN_CLOEXEC));
  const std::string path = os::path_of_descriptor(fd);
  if (inotify_add_watch(opens_.get(), path.c_str(), IN_OPEN | IN_MODIFY) < 0) opens_.reset();
  had_writer_ = has_writer(fd);
}

Written WriteDetector::written(std::uint64_t size_bytes) const {
  const auto status = status_of_regular_file(fd_);
  if (!status || !modified_) return Written::kUnknown;
  if (*modified_ != Time(status->stx_mtime.tv_sec, status->stx_mtime.tv_nsec) ||
      status->stx_size != size_bytes) {
    return Written::kYes;
  }
  int event_bytes = 0;
  const bool alone = !had_writer_.value_or(true) &&
                     ioctl(opens_.get(), FIONREAD, &event_bytes) == 0 && event_bytes == 0;
  return alone ? Written::kNo : Written::kUnknown;
}

}  // namespace farblock::tools
