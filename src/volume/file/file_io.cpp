// The system calls behind each operation on a file, and what stands in where one is missing.
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "block/image_format.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"
#include "volume/file/file.h"
#include "volume/segments.h"

namespace farblock::volume {
namespace {

constexpr std::size_t kChunkBytes = 256 * kKiB;  // Whole blocks of every size.

template <typename Call>
int error_of(Call call) {
  while (call() < 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

// The rest of a volume's last block, beyond the end of its file, reads as zeros.
bool is_padding(const File& file, std::uint64_t offset, std::uint64_t end) {
  return offset >= file.length_bytes() && end <= file.info().size_bytes;
}

int move_all(const File& file, block::Op operation, std::span<const iovec> segments,
             std::uint64_t offset, std::uint64_t length) {
  const auto move = operation == block::Op::kRead ? preadv : pwritev;
  SegmentCursor cursor(segments);
  for (const std::uint64_t end = offset + length; offset < end;) {
    const std::span<const iovec> next = cursor.next();
    const ssize_t moved = move(file.fd(), next.data(), static_cast<int>(next.size()), offset);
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

int move_all(const File& file, block::Op operation, std::span<std::byte> bytes,
             std::uint64_t offset) {
  const iovec segment{bytes.data(), bytes.size()};
  return move_all(file, operation, {&segment, 1}, offset, bytes.size());
}

// Calls `step(chunk, offset)` along the request's range, with this thread's page-aligned buffer.
template <typename Step>
int in_chunks(const Request& request, Step step) {
  thread_local os::Mapping buffer;
  if (buffer.size() == 0) {
    auto made = os::Mapping::anonymous(kChunkBytes);
    if (!made) return ENOMEM;
    buffer = std::move(*made);
  }
  for (std::uint64_t done = 0; done < request.length_bytes; done += kChunkBytes) {
    const auto size = std::min<std::uint64_t>(kChunkBytes, request.length_bytes - done);
    if (const int error = step(buffer.bytes().first(size), request.offset_bytes + done)) {
      return error;
    }
  }
  return 0;
}

int allocate(int fd, int mode, const Request& request) {
  return error_of([&] {
    return fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, request.offset_bytes, request.length_bytes);
  });
}

// A device says EINVAL to a range that is not whole sectors, and EBUSY if it cannot drop its cache.
bool is_unsupported(int error) {
  return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL || error == EBUSY;
}

}  // namespace

bool File::is_aligned(const Request& request) const {
  if (info_.memory_alignment_bytes == 1) return true;
  std::uintptr_t bits = 0;
  for (const iovec& segment : request.segments) {
    bits |= reinterpret_cast<std::uintptr_t>(segment.iov_base) | segment.iov_len;
  }
  return bits % info_.memory_alignment_bytes == 0;
}

int File::transfer(const Request& request) const {
  const block::Op operation = request.operation;
  if (is_aligned(request)) {
    return move_all(*this, operation, request.segments, request.offset_bytes, request.length_bytes);
  }
  SegmentCursor cursor(request.segments);
  return in_chunks(request, [&](std::span<std::byte> chunk, std::uint64_t offset) {
    if (operation == block::Op::kWrite) cursor.copy_to(chunk);
    const int error = move_all(*this, operation, chunk, offset);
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
  const int error = is_device_ ? error_of([&] { return ioctl(fd(), BLKDISCARD, range.data()); })
                               : allocate(fd(), FALLOC_FL_PUNCH_HOLE, request);
  return is_unsupported(error) ? 0 : error;
}

int File::write_zeroes(const Request& request) const {
  int error = request.unmap ? allocate(fd(), FALLOC_FL_PUNCH_HOLE, request) : EOPNOTSUPP;
  if (is_unsupported(error)) error = allocate(fd(), FALLOC_FL_ZERO_RANGE, request);
  if (!is_unsupported(error)) return error;
  return in_chunks(request, [&](std::span<std::byte> chunk, std::uint64_t offset) {
    if (offset == request.offset_bytes) std::memset(chunk.data(), 0, chunk.size());
    return move_all(*this, block::Op::kWrite, chunk, offset);
  });
}

int File::sync() const {
  const auto sync_through = [](int fd) { return error_of([fd] { return fdatasync(fd); }); };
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
