// A file, a block device or a stream as the source of a copy.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "block/image_format.h"
#include "os/bytes.h"
#include "os/error.h"
#include "tools/copy/copy_end.h"
#include "tools/copy/open_file.h"
#include "tools/copy/write_detector.h"

namespace farblock::tools {
namespace {

/// Keeps each request of the destination short, and the progress moving.
constexpr std::uint64_t kMaxHoleBytes = 256 * kMiB;

class FileSource final : public CopySource {
 public:
  explicit FileSource(OpenFile file) : file_(std::move(file)) { drop_cache(); }

  Result<> start(Chunk& chunk) override {
    chunk.offset_bytes = next_bytes_;
    chunk.size_bytes = hole_bytes();
    chunk.hole = chunk.size_bytes > 0;
    if (!chunk.hole) FARBLOCK_TRY(read_into(chunk));
    next_bytes_ += chunk.size_bytes;
    return {};
  }
  [[nodiscard]] std::optional<std::uint64_t> size_bytes() const override {
    return file_.size_bytes;
  }
  [[nodiscard]] Permissions permissions() const override { return Permissions::of(file_.fd.get()); }

  Result<const char*> image_format(bool /*wait*/) override {
    if (file_.start_bytes != 0) return nullptr;
    const auto format = block::read_image_format(file_.fd.get(), file_.size_bytes);
    return format ? format : fail(format.error(), "{}", file_.name);
  }

  Result<Written> written() override {
    return detector_.written(file_.start_bytes + file_.size_bytes);
  }

  void rewind() override {
    next_bytes_ = 0;
    drop_cache();
  }

 private:
  /// The page cache does not see writes to a device's partitions, or those of another machine.
  void drop_cache() const {
    if (!detector_.sees_all_writers()) posix_fadvise(file_.fd.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  [[nodiscard]] std::uint64_t left_bytes() const { return file_.size_bytes - next_bytes_; }
  [[nodiscard]] off_t position() const { return file_.start_bytes + next_bytes_; }

  /// Smaller holes are read, and found again as zeros.
  [[nodiscard]] std::uint64_t hole_bytes() const {
    off_t data = lseek(file_.fd.get(), position(), SEEK_DATA);
    if (data < 0 && errno == ENXIO) data = lseek(file_.fd.get(), 0, SEEK_END);
    const std::uint64_t size = std::max<off_t>(data - position(), 0);
    return round_down(std::min({size, left_bytes(), kMaxHoleBytes}), kChunkUnitBytes);
  }

  Result<> read_into(Chunk& chunk) const {
    const std::uint64_t wanted = std::min<std::uint64_t>(kChunkBytes, left_bytes());
    for (std::uint64_t& done = chunk.size_bytes; done < wanted;) {
      const ssize_t got =
          pread(file_.fd.get(), chunk.data + done, wanted - done, position() + done);
      if (got < 0 && errno != EINTR) return fail_errno("cannot read {}", file_.name);
      if (got == 0) return fail(Errc::kIo, "{} shrank while it was being read", file_.name);
      done += std::max<ssize_t>(got, 0);
    }
    return {};
  }

  OpenFile file_;
  WriteDetector detector_{file_.fd.get()};
  std::uint64_t next_bytes_ = 0;
};

class StreamSource final : public CopySource {
 public:
  explicit StreamSource(OpenFile file) : file_(std::move(file)) {}

  Result<> start(Chunk& chunk) override {
    const std::size_t ahead = std::exchange(ahead_bytes_, 0);
    chunk.offset_bytes = next_bytes_ - ahead;
    std::memcpy(chunk.data, ahead_.data(), ahead);
    FARBLOCK_TRY(assign(chunk.size_bytes, fill({chunk.data + ahead, kChunkBytes - ahead})));
    chunk.size_bytes += ahead;
    return {};
  }
  void end_after(std::uint64_t size_bytes) override {
    end_bytes_ = std::min(end_bytes_, size_bytes);
  }
  void cancel() override { cancelled_ = true; }
  [[nodiscard]] Permissions permissions() const override { return Permissions::of(file_.fd.get()); }

  Result<const char*> image_format(bool wait) override {
    if (!wait) return nullptr;
    FARBLOCK_TRY(assign(ahead_bytes_, fill(ahead_)));
    return block::image_format(text_of({ahead_.data(), ahead_bytes_}));
  }

  // A regular file is read as a stream only if it was empty.
  Result<Written> written() override {
    struct stat status {};
    if (fstat(file_.fd.get(), &status) != 0) return fail_errno("cannot read {}", file_.name);
    const bool grew =
        S_ISREG(file_.type) && static_cast<std::uint64_t>(status.st_size) > file_.start_bytes;
    return grew ? Written::kYes : Written::kNo;
  }

 private:
  /// Returns how many bytes it read, which is less than `room` holds only at the end of the stream.
  Result<std::size_t> fill(std::span<std::byte> room) {
    std::size_t done = 0;
    while (done < room.size() && next_bytes_ < end_bytes_ && !cancelled_) {
      if (!os::wait_readable(file_.fd.get(), std::chrono::milliseconds(100))) continue;
      const ssize_t got = read(file_.fd.get(), room.data() + done,
                               std::min(room.size() - done, end_bytes_ - next_bytes_));
      if (got < 0 && (errno == EINTR || errno == EAGAIN)) continue;
      if (got < 0) return fail_errno("cannot read {}", file_.name);
      if (got == 0) end_bytes_ = next_bytes_;
      done += got;
      next_bytes_ += got;
    }
    return done;
  }

  OpenFile file_;
  std::array<std::byte, block::kImageSignatureBytes> ahead_{};  // Read before the first chunk.
  std::size_t ahead_bytes_ = 0;
  std::uint64_t next_bytes_ = 0;
  std::uint64_t end_bytes_ = UINT64_MAX;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

Result<std::unique_ptr<CopySource>> open_file_source(const std::string& path,
                                                     const std::string& name) {
  auto file = open_file(path, name, O_RDONLY);
  FARBLOCK_TRY(file);
  // Files such as those in /proc have content but no size.
  if (file->size_bytes == 0) return std::make_unique<StreamSource>(std::move(*file));
  return std::make_unique<FileSource>(std::move(*file));
}

}  // namespace farblock::tools
