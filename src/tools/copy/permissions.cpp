#include "tools/copy/permissions.h"

#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "os/error.h"

namespace farblock::tools {
namespace {

constexpr const char* kAclAttribute = "system.posix_acl_access";

/// With an ACL, the mode's bits for the group and for others do not tell who gets in.
bool has_acl(int fd) { return fgetxattr(fd, kAclAttribute, nullptr, 0) > 0; }

/// Filesystems such as FAT give all files one mode, and refuse to change it.
Result<> set_mode(int fd, mode_t mode) {
  if (fchmod(fd, mode) == 0 || errno == EPERM || errno == EOPNOTSUPP) return {};
  return fail_errno("cannot set its mode");
}

Result<> copy_extended_attributes(int old_fd, int new_fd) {
  fremovexattr(new_fd, kAclAttribute);  // One that the folder gave it.
  std::vector<char> names(XATTR_LIST_MAX);
  std::vector<char> value(XATTR_SIZE_MAX);
  const ssize_t size = std::max<ssize_t>(flistxattr(old_fd, names.data(), names.size()), 0);
  for (const char* name = names.data(); name < names.data() + size; name += std::strlen(name) + 1) {
    const ssize_t got = fgetxattr(old_fd, name, value.data(), value.size());
    const bool kept = got >= 0 && fsetxattr(new_fd, name, value.data(), got, 0) == 0;
    // Only ACLs are under "system". Some of the others take a privilege to set.
    if (!kept && std::string_view(name).starts_with("system.")) {
      return fail_errno("cannot keep its ACL");
    }
  }
  return {};
}

}  // namespace

Permissions Permissions::of(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) return {};
  return {status.st_mode & (has_acl(fd) ? 0600U : 0666U), status.st_gid};
}

Result<> Permissions::apply_to(int fd) const {
  struct stat status {};
  if (fstat(fd, &status) != 0) return fail_errno("cannot read its mode");
  mode_t allowed = mode;
  // The group's bits would be for other users than the source's: keep what it allows everyone.
  if (status.st_gid != group || has_acl(fd)) {
    const mode_t for_all = mode & (mode >> 3U) & S_IRWXO;
    allowed = (mode & S_IRWXU) | for_all << 3U | for_all;
  }
  const mode_t mask = umask(0077);
  umask(mask);
  return set_mode(fd, allowed & ~mask);
}

Result<> copy_attributes(int old_fd, int new_fd) {
  struct stat old {};
  struct stat made {};
  if (fstat(old_fd, &old) != 0 || fstat(new_fd, &made) != 0) {
    return fail_errno("cannot read its owner");
  }
  if ((old.st_uid != made.st_uid || old.st_gid != made.st_gid) &&
      fchown(new_fd, old.st_uid, old.st_gid) != 0) {
    return fail_errno("cannot keep its owner and group");
  }
  FARBLOCK_TRY(copy_extended_attributes(old_fd, new_fd));
  return set_mode(new_fd, old.st_mode & ACCESSPERMS);
}

}  // namespace farblock::tools
