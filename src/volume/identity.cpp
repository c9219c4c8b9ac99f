// Gathers what the kernel knows for certain of a file or a device, and hashes it.
#include "volume/identity.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <array>
#include <string>

#include "os/fd.h"

namespace farblock::volume {
namespace {

std::string first_line_of(const std::string& path) {
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 4096> text;
  const ssize_t got = read(file.get(), text.data(), text.size());
  const std::string whole(text.data(), got > 0 ? got : 0);
  return whole.substr(0, whole.find('\n'));
}

struct statx status_of(int fd) {
  struct statx status {};
  statx(fd, "", AT_EMPTY_PATH, STATX_TYPE | STATX_INO | STATX_BTIME, &status);
  return status;
}

// Device numbers can change at a reboot, so they serve only where there is nothing better.
std::string describe_file(int fd) {
  const struct statx status = status_of(fd);
  long generation = 0;  // Tells a reused inode from its last use, within one tick of the clock.
  ioctl(fd, FS_IOC_GETVERSION, &generation);
  const std::string origin =
      (status.stx_mask & STATX_BTIME) != 0
          ? fmt::format("born {}.{}", status.stx_btime.tv_sec, status.stx_btime.tv_nsec)
          : fmt::format("on {}:{}", status.stx_dev_major, status.stx_dev_minor);
  return fmt::format("file {}.{} {}", status.stx_ino, generation, origin);
}

// `folder` is a whole disk's, in sysfs.
std::string describe_disk(const std::string& folder) {
  for (const char* name : {"wwid", "device/wwid", "dm/uuid", "md/uuid", "serial"}) {
    if (std::string id = first_line_of(folder + name); !id.empty()) return id;
  }
  const os::Fd backing(
      ::open(first_line_of(folder + "loop/backing_file").c_str(), O_RDONLY | O_CLOEXEC));
  if (!backing) return "";
  return describe_file(backing.get()) + " from " + first_line_of(folder + "loop/offset");
}

std::string describe_device(const struct statx& status) {
  const std::string number = fmt::format("{}:{}", status.stx_rdev_major, status.stx_rdev_minor);
  const std::string folder = "/sys/dev/block/" + number + "/";
  const std::string partition_start = first_line_of(folder + "start");
  const std::string disk = describe_disk(partition_start.empty() ? folder : folder + "../");
  return fmt::format("device {} at {}", disk.empty() ? number : disk, partition_start);
}

}  // namespace

std::uint64_t identity_of(int fd) {
  const struct statx status = status_of(fd);
  const std::string text = S_ISBLK(status.stx_mode) ? describe_device(status) : describe_file(fd);
  return XXH64(text.data(), text.size(), 0) | 1;
}

}  // namespace farblock::volume
