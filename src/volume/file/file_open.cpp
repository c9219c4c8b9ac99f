// Opens, locks and measures a volume's file, and creates or lengthens it.
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "block/image_format.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/random.h"
#include "volume/file/file.h"
#include "volume/file/image_lock.h"
#include "volume/kinds.h"

// Linux's headers have it since 5.17, and RHEL 9's do not.
#ifndef FUSE_SUPER_MAGIC
#define FUSE_SUPER_MAGIC 0x65735546
#endif

namespace farblock::volume {
namespace {

constexpr const char* kReadOnlyRemedy = "add ,read-only to serve it for reading";

Failure explain_open_failure(const Spec& spec) {
  const int number = errno;
  const Error cause = errno_error(number);
  if (number == EBUSY) return fail(Errc::kBusy, "it is mounted, or another process has it open");
  if (number == ENOENT && !spec.size_bytes && !spec.read_only) {
    return fail(cause.code, "there is no such file; add ,size=SIZE to create it");
  }
  if (number != EISDIR && !spec.read_only && access(spec.path.c_str(), R_OK) == 0) {
    return fail(cause.code, "{}; {}", cause.message, kReadOnlyRemedy);
  }
  return fail(cause);
}

Result<os::Fd> try_to_open(const Spec& spec) {
  // O_NONBLOCK, or a named pipe would hang here.
  int flags = O_CLOEXEC | O_NOCTTY | O_NONBLOCK | (spec.read_only ? O_RDONLY : O_RDWR);
  struct stat status {};
  if (stat(spec.path.c_str(), &status) != 0) {
    if (spec.size_bytes && !spec.read_only) flags |= O_CREAT;
  } else if (S_ISBLK(status.st_mode) && !spec.read_only) {
    flags |= O_EXCL;
  }
  os::Fd fd(::open(spec.path.c_str(), flags, S_IRUSR | S_IWUSR));
  if (!fd) return explain_open_failure(spec);
  if (fstat(fd.get(), &status) != 0 || !(S_ISREG(status.st_mode) || S_ISBLK(status.st_mode))) {
    return fail(Errc::kInvalidArgument, "it is neither a file nor a block device");
  }
  if (fcntl(fd.get(), F_SETFL, 0) != 0) return fail(errno_error(errno));
  FARBLOCK_TRY(lock_image(fd.get(), !spec.read_only));
  return fd;
}

Result<os::Fd> open_and_lock(const Spec& spec) {
  const TimePoint deadline = after(os::now(), spec.lock_timeout);
  while (true) {
    auto fd = try_to_open(spec);
    if (fd || fd.error().code != Errc::kBusy) return fd;
    if (os::now() >= deadline) {
      return fail(Errc::kBusy, "it is in use: {}; stop that first", fd.error().message);
    }
    // Two that start together each see the other; uneven pauses let one of them win.
    std::this_thread::sleep_for(std::chrono::milliseconds(5 + os::random_id() % 20));
  }
}

// A flush must not be undone by a power cut that takes the new file's name or size.
Result<> set_first_size(int fd, const std::string& path, std::uint64_t size_bytes) {
  if (ftruncate(fd, static_cast<off_t>(size_bytes)) != 0 || fsync(fd) != 0) {
    return fail_errno("cannot make it {} bytes long", size_bytes);
  }
  const std::string parent = path.substr(0, path.rfind('/') + 1) + ".";
  const os::Fd folder(::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder && fsync(folder.get()) != 0 && errno != EINVAL) {
    return fail_errno("cannot sync its folder");
  }
  return {};
}

Result<std::uint64_t> usable_size(const Spec& spec, std::uint64_t size_bytes, bool is_device,
                                  const LogCallback& sink) {
  if (size_bytes < spec.block_size_bytes) {
    return fail(Errc::kInvalidArgument,
                "it holds {} bytes, less than one block of {} bytes; lengthen it with `truncate`",
                size_bytes, spec.block_size_bytes);
  }
  if (spec.size_bytes && *spec.size_bytes != size_bytes) {
    log(sink, LogLevel::kWarning, "{} exists and keeps its {} bytes; size={} is not applied{}",
        spec.path, size_bytes, *spec.size_bytes,
        *spec.size_bytes > size_bytes ? "; grow it with `farblock resize`" : "");
  }
  const std::uint64_t usable = is_device ? round_down(size_bytes, spec.block_size_bytes)
                                         : round_up(size_bytes, spec.block_size_bytes);
  if (usable != size_bytes) {
    log(sink, LogLevel::kWarning, "{} holds {} bytes, which is not whole blocks of {}: {}",
        spec.path, size_bytes, spec.block_size_bytes,
        is_device
            ? fmt::format("only the first {} bytes are served; a smaller block-size serves all",
                          usable)
            : fmt::format("it is served as {} bytes, with zeros at the end", usable));
  }
  return usable;
}

struct DirectRules {
  std::uint32_t offset_alignment_bytes;  // Zero: the file takes no direct I/O.
  std::uint32_t memory_alignment_bytes;
};

DirectRules direct_rules_of(int fd) {
  struct statx status {};
  if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
      (status.stx_mask & STATX_DIOALIGN) != 0) {
    return {status.stx_dio_offset_align, status.stx_dio_mem_align};
  }
  // Trying is no way to find out: a hole can be read at any alignment.
  unsigned sector_bytes = 4096;
  ioctl(fd, BLKSSZGET, &sector_bytes);
  return {sector_bytes, sector_bytes};
}

}  // namespace

bool is_on_local_filesystem(int fd) {
  constexpr long kZfs = 0x2fc12fc1;
  constexpr long kBcachefs = 0xca451a4e;
  struct statfs filesystem {};
  if (fstatfs(fd, &filesystem) != 0) return false;
  switch (filesystem.f_type) {
    case EXT4_SUPER_MAGIC:
    case XFS_SUPER_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case kZfs:
    case kBcachefs:
    case OVERLAYFS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case RAMFS_MAGIC: return true;
    default: return false;
  }
}

Result<File> File::open(const Spec& spec, const LogCallback& log) {
  const bool existed = access(spec.path.c_str(), F_OK) == 0;
  auto fd = open_and_lock(spec);
  if (!fd) return fail(fd.error(), "cannot serve {}", spec.path);
  File file;
  file.fd_ = std::move(*fd);
  if (auto examined = file.examine(spec, log); !examined) {
    if (!existed && lseek(file.fd(), 0, SEEK_END) == 0) unlink(spec.path.c_str());
    return fail(examined.error(), "cannot serve {}", spec.path);
  }
  return file;
}

Result<> File::examine(const Spec& spec, const LogCallback& log) {
  struct stat status {};
  struct statfs filesystem {};
  if (fstat(fd(), &status) != 0 || fstatfs(fd(), &filesystem) != 0) return fail(errno_error(errno));
  is_device_ = S_ISBLK(status.st_mode);
  in_memory_ =
      !is_device_ && (filesystem.f_type == TMPFS_MAGIC || filesystem.f_type == RAMFS_MAGIC);
  on_fuse_ = !is_device_ && filesystem.f_type == FUSE_SUPER_MAGIC;
  is_local_ = !is_device_ && is_on_local_filesystem(fd());
  if (!is_device_ && !in_memory_ && !on_fuse_ && !spec.read_only)
    FARBLOCK_TRY(open_for_syncs(spec));
  // An archive of a blank disk can be shorter than one block.
  if (!is_device_ && !spec.raw && std::cmp_less(status.st_size, spec.block_size_bytes)) {
    FARBLOCK_TRY(check_raw(block::read_image_format(fd()).value_or(nullptr), spec.path));
  }
  if (spec.direct) FARBLOCK_TRY(make_direct(spec));

  auto size_bytes = static_cast<std::uint64_t>(status.st_size);
  if (is_device_) {
    int locked = 0;
    if (ioctl(fd(), BLKGETSIZE64, &size_bytes) != 0 || ioctl(fd(), BLKROGET, &locked) != 0) {
      return fail(errno_error(errno));
    }
    if (locked != 0 && !spec.read_only) {
      return fail(Errc::kReadOnly, "the device takes no writes; {}", kReadOnlyRemedy);
    }
  } else if (size_bytes == 0 && spec.size_bytes && !spec.read_only) {
    size_bytes = *spec.size_bytes;
    FARBLOCK_TRY(set_first_size(fd(), spec.path, size_bytes));
    is_new_ = true;
  }
  length_bytes_ = size_bytes;
  const auto usable = usable_size(spec, size_bytes, is_device_, log);
  FARBLOCK_TRY(usable);
  info_.size_bytes = *usable;
  info_.block_size_bytes = spec.block_size_bytes;
  info_.read_only = spec.read_only;
  info_.shared = spec.shared;
  return {};
}

// Linux reports a failed write-back once to each open file, and on NFS a later write can be the
// call that gets it (see nfs_file_write). So syncs have an open file that nothing else uses.
Result<> File::open_for_syncs(const Spec& spec) {
  sync_fd_.reset(::open(spec.path.c_str(), O_RDWR | O_CLOEXEC | O_NOCTTY));
  struct stat first {};
  struct stat second {};
  if (!sync_fd_ || fstat(fd(), &first) != 0 || fstat(sync_fd_.get(), &second) != 0) {
    return fail_errno("cannot open it a second time");
  }
  if (first.st_dev == second.st_dev && first.st_ino == second.st_ino) return {};
  return fail(Errc::kBusy, "it was replaced while it was being opened; try again");
}

Result<> File::lengthen(std::uint64_t present_bytes, std::uint64_t wanted_bytes) const {
  // Nothing uses the descriptor's position.
  const off_t end = lseek(fd(), 0, SEEK_END);
  if (end < 0) return fail_errno("cannot measure it");
  if (std::cmp_greater_equal(end, wanted_bytes)) return {};
  if (is_device_) {
    return fail(Errc::kNoSpace, "its device holds only {} bytes; enlarge the device first", end);
  }
  // Zeros in place of what was cut off would hide the loss.
  if (std::cmp_less(end, present_bytes)) return fail(Errc::kIo, "another process has shortened it");
  if (ftruncate(fd(), static_cast<off_t>(wanted_bytes)) != 0) {
    return fail_errno("cannot make its file {} bytes long", wanted_bytes);
  }
  return {};
}

Result<> File::make_direct(const Spec& spec) {
  const DirectRules rules = in_memory_ ? DirectRules{1, 1} : direct_rules_of(fd());
  if (rules.offset_alignment_bytes == 0 || fcntl(fd(), F_SETFL, O_DIRECT) != 0) {
    return fail(Errc::kUnsupported, "its filesystem has no direct I/O; leave out ,direct");
  }
  if (rules.offset_alignment_bytes > spec.block_size_bytes) {
    return fail(Errc::kInvalidArgument,
                "direct I/O there needs blocks of {0} bytes, not {1}; add ,block-size={0} or "
                "leave out ,direct",
                rules.offset_alignment_bytes, spec.block_size_bytes);
  }
  info_.memory_alignment_bytes =
      std::max(rules.offset_alignment_bytes, rules.memory_alignment_bytes);
  info_.io_outlives_process = !in_memory_;
  return {};
}

}  // namespace farblock::volume
