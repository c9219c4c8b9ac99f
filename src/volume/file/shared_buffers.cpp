#include "volume/file/shared_buffers.h"

#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/sysmacros.h>

#include <filesystem>

#include "os/file.h"

namespace farblock::volume {
namespace {

bool file_starts_with(const std::string& path, std::string_view prefix) {
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(prefix.size(), '\0');
  return file && os::read_up_to(file.get(), text.data(), text.size()) > 0 && text == prefix;
}

}  // namespace

bool tolerates_shared_buffers(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) return false;
  const bool is_device = S_ISBLK(status.st_mode);
  const std::uint32_t type = os::filesystem_type(fd);
  if (!is_device && type != EXT4_SUPER_MAGIC && type != XFS_SUPER_MAGIC) return false;
  const dev_t device = is_device ? status.st_rdev : status.st_dev;
  return device_tolerates_shared_buffers(
      fmt::format("/sys/dev/block/{}:{}", major(device), minor(device)));
}

bool device_tolerates_shared_buffers(const std::string& folder) {
  const std::string disk =
      os::has_file_type(S_IFREG, folder + "/partition") ? folder + "/.." : folder;
  if (!file_starts_with(disk + "/queue/stable_writes", "0")) return false;

  // A mirror does not ask for stable writes, though its sides would differ. So of the devices that
  // are made of others, only a logical volume on a single one counts.
  std::error_code error;
  std::filesystem::directory_iterator lower(disk + "/slaves", error);
  const std::filesystem::directory_iterator end;
  if (lower == end) return !error;
  const std::string first = lower->path();
  return lower.increment(error) == end && !error && file_starts_with(disk + "/dm/uuid", "LVM-") &&
         device_tolerates_shared_buffers(first);
}

}  // namespace farblock::volume
