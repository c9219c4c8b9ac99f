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

off_t opposite_of(off_t byte) { return byte % 100 + (byte < kForbids ? kForbids : kUses); }

struct flock one_byte(short type, off_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

Failure conflict() {
  return fail(Errc::kBusy, "another target, bridge or virtual machine has it open");
}

}  // namespace

Result<> lock_image(int fd, bool writes) {
  std::vector<off_t> own_bytes = {kUses + kRead, kForbids + kWrite, kForbids + kResize};
  if (writes) own_bytes.push_back(kUses + kWrite);

  for (const off_t byte : own_bytes) {
    struct flock lock = one_byte(F_RDLCK, byte);
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0) continue;
    if (errno == EAGAIN || errno == EACCES) return conflict();
    return fail_errno("its filesystem gives no locks");
  }
  for (const off_t byte : own_bytes) {
    struct flock probe = one_byte(F_WRLCK, opposite_of(byte));
    if (fcntl(fd, F_OFD_GETLK, &probe) != 0) return fail_errno("its locks cannot be read");
    if (probe.l_type != F_UNLCK) return conflict();
  }
  return {};
}

}  // namespace farblock::volume
