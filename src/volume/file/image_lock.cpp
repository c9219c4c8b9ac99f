// QEMU's convention: a shared lock on byte 100 + N says "I use permission N", and one on byte
// 200 + N says "nobody else may". A user sets its own bytes, then looks at the opposite ones.
#include "volume/file/image_lock.h"

#include <fcntl.h>

#include <vector>

#include "os/error.h"

namespace farblock::volume {
namespace {

constexpr off_t kUses = 100;
constexpr off_t kForbids = 200;

constexpr off_t kRead = 0;
constexpr off_t kWrite = 1;
constexpr off_t kResize = 3;

struct Declaration {
  off_t own_byte;
  off_t conflicting_byte;
};

constexpr Declaration uses(off_t permission) { return {kUses + permission, kForbids + permission}; }
constexpr Declaration forbids(off_t permission) {
  return {kForbids + permission, kUses + permission};
}

struct flock one_byte(short type, off_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

Failure conflict() { return fail(Errc::kBusy, "another target or a virtual machine has it open"); }

}  // namespace

Result<> lock_image(int fd, bool writes) {
  std::vector<Declaration> declarations = {uses(kRead), forbids(kWrite), forbids(kResize)};
  if (writes) declarations.push_back(uses(kWrite));

  for (const Declaration& declaration : declarations) {
    struct flock lock = one_byte(F_RDLCK, declaration.own_byte);
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0) continue;
    if (errno == EAGAIN || errno == EACCES) return conflict();
    return fail_errno("its filesystem gives no locks");
  }
  for (const Declaration& declaration : declarations) {
    struct flock probe = one_byte(F_WRLCK, declaration.conflicting_byte);
    if (fcntl(fd, F_OFD_GETLK, &probe) != 0) return fail_errno("its locks cannot be read");
    if (probe.l_type != F_UNLCK) return conflict();
  }
  return {};
}

}  // namespace farblock::volume
