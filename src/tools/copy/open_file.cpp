#include "tools/copy/open_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "os/error.h"
#include "os/file.h"

namespace farblock::tools {
namespace {

/// On other filesystems, such as NFS or FUSE, the kernel may not know every writer.
bool leases_see_all_writers(int fd) {
  constexpr auto kLocal =
      std::to_array<std::uint32_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                    F2FS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC});
  return std::ranges::count(kLocal, os::filesystem_type(fd)) != 0;
}

}  // namespace

Result<OpenFile> open_file(const std::string& path, const std::string& name, int flags) {
  const int standard = flags == O_RDONLY ? STDIN_FILENO : STDOUT_FILENO;
  OpenFile file{name, os::Fd(path == "-" ? fcntl(standard, F_DUPFD_CLOEXEC, 0)
                                         : open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY))};
  const int fd = file.fd.get();
  struct stat status {};
  if (fd < 0 || fstat(fd, &status) != 0) return fail_errno("cannot open {}", name);
  file.type = status.st_mode;
  if (S_ISDIR(file.type)) return fail(Errc::kInvalidArgument, "{} is a folder; name a file", name);
  if (isatty(fd) != 0) {
    return fail(Errc::kInvalidArgument, "{} is a terminal; use a file or a pipe", name);
  }
  if (file.seekable()) {
    const off_t start = lseek(fd, 0, SEEK_CUR);
    const off_t end = S_ISBLK(file.type) ? lseek(fd, 0, SEEK_END) : status.st_size;
    if (start < 0 || end < 0 || lseek(fd, start, SEEK_SET) < 0) {
      return fail_errno("cannot find the size of {}", name);
    }
    file.start_bytes = start;
    file.size_bytes = std::max<off_t>(end - start, 0);
  }
  return file;
}

// The kernel grants a read lease only on a file with no writer. A writer that comes during the
// lease causes a signal, and SIGURG, unlike the default SIGIO, does not end the process.
std::optional<bool> has_writer(int fd) {
  if (!leases_see_all_writers(fd) || fcntl(fd, F_SETSIG, SIGURG) != 0) return std::nullopt;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0) {
    return errno == EAGAIN ? std::optional(true) : std::nullopt;
  }
  fcntl(fd, F_SETLEASE, F_UNLCK);
  return false;
}

}  // namespace farblock::tools
