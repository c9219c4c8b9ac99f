#include "volume/file/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "block/image_format.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/file.h"
#include "os/memory/mapping.h"
#include "os/random.h"
#include "os/text/units.h"
#include "volume/file/image_lock.h"
#include "volume/file/shared_buffers.h"
#include "volume/kinds.h"
#include "volume/segment_cursor.h"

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
  if (number == ENOENT && !os::open_folder_of(spec.path, O_PATH)) {
    return fail(cause.code, "its folder is missing; correct the path, or mount or make the folder");
  }
  if (struct stat link{};
      number == ENOENT && lstat(spec.path.c_str(), &link) == 0 && S_ISLNK(link.st_mode)) {
    return fail(cause.code,
                "it is a link to a missing file; correct the link, or mount its storage");
  }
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
  const os::Fd folder = os::open_folder_of(path);
  if (folder && fsync(folder.get()) != 0 && errno != EINVAL) {
    return fail_errno("cannot sync its folder");
  }
  return {};
}

Result<std::uint64_t> usable_size(const Spec& spec, std::uint64_t size_bytes, bool is_device) {
  if (size_bytes < spec.block_size_bytes) {
    return fail(Errc::kInvalidArgument,
                "it holds {} bytes, less than one block of {} bytes; lengthen it with `truncate`",
                size_bytes, spec.block_size_bytes);
  }
  return is_device ? round_down(size_bytes, spec.block_size_bytes)
                   : round_up(size_bytes, spec.block_size_bytes);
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
  // A trial read would prove nothing: a hole can be read at any alignment.
  unsigned sector_bytes = 4096;
  ioctl(fd, BLKSSZGET, &sector_bytes);
  return {sector_bytes, sector_bytes};
}

constexpr std::size_t kChunkBytes = 256 * kKiB;  // Whole blocks of every size.

int error_of(long returned) { return returned < 0 ? errno : 0; }

// The rest of a volume's last block, beyond the end of its file, reads as zeros.
bool is_padding(const File& file, std::uint64_t offset, std::uint64_t end) {
  return offset >= file.length_bytes() && end <= file.info().size_bytes;
}

int transfer_all(const File& file, block::Op operation, std::span<const iovec> segments,
                 std::uint64_t offset, std::uint64_t length) {
  const auto call = operation == block::Op::kRead ? preadv : pwritev;
  SegmentCursor cursor(segments);
  for (const std::uint64_t end = offset + length; offset < end;) {
    const std::span<const iovec> next = cursor.next();
    const ssize_t moved = call(file.fd(), next.data(), static_cast<int>(next.size()), offset);
    if (moved < 0 && errno == EINTR) continue;
    // Direct I/O may object to the odd offset before it finds the file's end.
    const bool at_end = moved == 0 || (moved < 0 && errno == EINVAL);
    if (at_end && operation == block::Op::kRead && is_padding(file, offset, end)) {
      cursor.fill_with_zeros(end - offset);
      return 0;
    }
    if (moved <= 0) return moved < 0 ? errno : ENODATA;
    cursor.skip(moved);
    offset += moved;
  }
  return 0;
}

int transfer_all(const File& file, block::Op operation, std::span<std::byte> bytes,
                 std::uint64_t offset) {
  const iovec segment{bytes.data(), bytes.size()};
  return transfer_all(file, operation, {&segment, 1}, offset, bytes.size());
}

// Calls `step(chunk, offset)` along the request's range, with this thread's page-aligned buffer.
template <typename Step>
int in_chunks(const Request& request, Step step) {
  thread_local os::Mapping buffer;
  if (buffer.size() == 0 && !assign(buffer, os::Mapping::anonymous(kChunkBytes))) return ENOMEM;
  for (std::uint64_t done = 0; done < request.length_bytes; done += kChunkBytes) {
    const auto size = std::min<std::uint64_t>(kChunkBytes, request.length_bytes - done);
    const int error = step(buffer.bytes().first(size), request.offset_bytes + done);
    if (error != 0) return error;
  }
  return 0;
}

int allocate(int fd, int mode, const Request& request) {
  return error_of(TEMP_FAILURE_RETRY(
      fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, request.offset_bytes, request.length_bytes)));
}

// A device says EINVAL to a range that is not whole sectors, and EBUSY if it cannot drop its cache.
bool is_unsupported(int error) {
  return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL || error == EBUSY;
}

}  // namespace

bool is_on_local_filesystem(int fd) {
  constexpr std::uint32_t kZfs = 0x2fc12fc1;
  constexpr std::uint32_t kBcachefs = 0xca451a4e;
  constexpr auto kLocal = std::to_array<std::uint32_t>(
      {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, kZfs, kBcachefs,
       OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, RAMFS_MAGIC});
  return std::ranges::count(kLocal, os::filesystem_type(fd)) != 0;
}

Result<File> File::open(const Spec& spec) {
  const bool existed = access(spec.path.c_str(), F_OK) == 0;
  File file;
  Result<> ready = assign(file.fd_, open_and_lock(spec));
  if (ready) ready = file.examine(spec);
  if (ready) return file;
  if (!existed && file.fd_ && lseek(file.fd(), 0, SEEK_END) == 0) unlink(spec.path.c_str());
  return fail(ready.error(), "cannot serve {}", spec.path);
}

Result<> File::examine(const Spec& spec) {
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
    const auto format = block::read_image_format(fd(), status.st_size);
    FARBLOCK_TRY(check_raw(format.value_or(nullptr), spec.path));
  }
  if (spec.direct) FARBLOCK_TRY(make_direct(spec));

  auto size_bytes = static_cast<std::uint64_t>(status.st_size);
  if (is_device_) {
    int read_only = 0;
    if (ioctl(fd(), BLKGETSIZE64, &size_bytes) != 0 || ioctl(fd(), BLKROGET, &read_only) != 0) {
      return fail(errno_error(errno));
    }
    if (read_only != 0 && !spec.read_only) {
      return fail(Errc::kReadOnly, "the device takes no writes; {}", kReadOnlyRemedy);
    }
  } else if (size_bytes == 0 && spec.size_bytes && !spec.read_only) {
    size_bytes = *spec.size_bytes;
    FARBLOCK_TRY(set_first_size(fd(), spec.path, size_bytes));
    is_new_ = true;
  }
  length_bytes_ = size_bytes;
  FARBLOCK_TRY(assign(info_.size_bytes, usable_size(spec, size_bytes, is_device_)));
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
  // If the bridge is killed too, only our locks hold its successor back, and readers share theirs.
  info_.direct_io_may_borrow = !spec.read_only && tolerates_shared_buffers(fd());
  return {};
}

bool File::is_aligned(const Request& request) const { return volume::is_aligned(request, info_); }

int File::transfer(const Request& request) const {
  const block::Op operation = request.operation;
  if (is_aligned(request)) {
    return transfer_all(*this, operation, request.segments, request.offset_bytes,
                        request.length_bytes);
  }
  SegmentCursor cursor(request.segments);
  return in_chunks(request, [&](std::span<std::byte> chunk, std::uint64_t offset) {
    if (operation == block::Op::kWrite) cursor.copy_to(chunk);
    const int error = transfer_all(*this, operation, chunk, offset);
    if (operation == block::Op::kRead && error == 0) cursor.fill_from(chunk);
    return error;
  });
}

bool File::read_if_cached(const Request& request) const {
  // A direct read waits for its device, whatever the flag says.
  if (info_.io_outlives_process) return false;
  const ssize_t got =
      preadv2(fd(), request.segments.data(), static_cast<int>(request.segments.size()),
              request.offset_bytes, RWF_NOWAIT);
  return std::cmp_equal(got, request.length_bytes);
}

int File::discard(const Request& request) const {
  std::array<std::uint64_t, 2> range = {request.offset_bytes, request.length_bytes};
  const int error = is_device_ ? error_of(TEMP_FAILURE_RETRY(ioctl(fd(), BLKDISCARD, range.data())))
                               : allocate(fd(), FALLOC_FL_PUNCH_HOLE, request);
  return is_unsupported(error) ? 0 : error;
}

int File::write_zeroes(const Request& request) const {
  int error = request.unmap ? allocate(fd(), FALLOC_FL_PUNCH_HOLE, request) : EOPNOTSUPP;
  if (is_unsupported(error)) error = allocate(fd(), FALLOC_FL_ZERO_RANGE, request);
  if (!is_unsupported(error)) return error;
  return in_chunks(request, [&](std::span<std::byte> chunk, std::uint64_t offset) {
    if (offset == request.offset_bytes) std::memset(chunk.data(), 0, chunk.size());
    return transfer_all(*this, block::Op::kWrite, chunk, offset);
  });
}

int File::sync() const {
  const auto sync_through = [](int fd) { return error_of(TEMP_FAILURE_RETRY(fdatasync(fd))); };
  if (!sync_fd_) return sync_through(fd());
  // A remote filesystem may keep data or errors with the descriptor that wrote.
  const int own = is_local_ ? 0 : sync_through(fd());
  const int any = sync_through(sync_fd_.get());
  return own != 0 ? own : any;
}

Result<const char*> File::read_format() const {
  // Whole blocks, for direct I/O.
  const std::uint64_t block_bytes = info_.block_size_bytes;
  const auto read_at = [&](std::uint64_t offset) -> Result<std::string> {
    const std::uint64_t start = round_down(offset, block_bytes);
    std::string blocks(std::min(2 * block_bytes, info_.size_bytes - start), '\0');
    const iovec segment{blocks.data(), blocks.size()};
    const Request request{
        .offset_bytes = start, .length_bytes = blocks.size(), .segments = {&segment, 1}};
    if (const int error = transfer(request)) return fail(errno_error(error), "cannot read it");
    return blocks.substr(offset - start, block::kImageSignatureBytes);
  };
  const auto start = read_at(0);
  FARBLOCK_TRY(start);
  const auto end = read_at(std::min(length_bytes_, info_.size_bytes) - block::kImageSignatureBytes);
  FARBLOCK_TRY(end);
  return block::image_format(*start, *end);
}

}  // namespace farblock::volume
