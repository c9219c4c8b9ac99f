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
#include "tools/copy/data_map.h"
#include "tools/copy/open_file.h"
#include "tools/copy/write_detector.h"

namespace farblock::tools {
namespace {

class FileSource final : public CopySource, private DataMap {
 public:
  explicit FileSource(OpenFile file) : file_(std::move(file)) { drop_cache(); }

  Result<> start(Chunk& chunk) override {
    const auto run = plan_chunk(*this, next_bytes_, file_.size_bytes, chunk);
    FARBLOCK_TRY(run);
    next_bytes_ += chunk.size_bytes;
    return read_run(*run, chunk.data + (chunk.hole ? 0 : run->offset_bytes - chunk.offset_bytes));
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

  Result<> rewind() override {
    next_bytes_ = data_start_ = data_end_ = 0;
    drop_cache();
    return {};
  }

 private:
  /// The page cache does not see writes to a device's partitions, or those of another machine.
  void drop_cache() const {
    if (!detector_.sees_all_writers()) posix_fadvise(file_.fd.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  Result<Extent> next_data(std::uint64_t start, std::uint64_t end) override {
    if (start >= data_end_) find_data(start);
    return clip({data_start_, data_end_ - data_start_}, start, end);
  }

  /// If the filesystem cannot tell, all is data. So is what the file has lost by shrinking.
  void find_data(std::uint64_t start) {
    const int fd = file_.fd.get();
    const auto origin = static_cast<off_t>(file_.start_bytes);
    const off_t position = origin + static_cast<off_t>(start);
    off_t data = lseek(fd, position, SEEK_DATA);
    if (data < 0 && errno == ENXIO) data = lseek(fd, 0, SEEK_END);
    data = std::max(data, position);
    const off_t hole = lseek(fd, data, SEEK_HOLE);
    data_start_ = std::min<std::uint64_t>(data - origin, file_.size_bytes);
    data_end_ = hole > data ? hole - origin : file_.size_bytes;
  }

  Result<> read_run(const Extent& run, std::byte* data) const {
    for (std::uint64_t done = 0; done < run.size_bytes;) {
      const ssize_t got = pread(file_.fd.get(), data + done, run.size_bytes - done,
                                static_cast<off_t>(file_.start_bytes + run.offset_bytes + done));
      if (got < 0 && errno != EINTR) return fail_errno("cannot read {}", file_.name);
      if (got == 0) return fail(Errc::kIo, "{} shrank while it was being read", file_.name);
      done += std::max<ssize_t>(got, 0);
    }
    return {};
  }

  OpenFile file_;
  WriteDetector detector_{file_.fd.get()};
  std::uint64_t next_bytes_ = 0;
  std::uint64_t data_start_ = 0;  // These two are the last answer of the filesystem.
  std::uint64_t data_end_ = 0;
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
    chunk.read_bytes = chunk.size_bytes;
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
