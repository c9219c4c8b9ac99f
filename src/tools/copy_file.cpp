// A file, a block device or a stream as either end of a copy.
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <vector>

#include "os/bytes.h"
#include "os/error.h"
#include "tools/copy_ends.h"

namespace farblock::tools {
namespace {

/// Keeps each request of the destination short, and the progress moving.
constexpr std::uint64_t kLargestHoleBytes = 256 * kMiB;

struct File {
  std::string name;
  os::Fd fd;
  mode_t type = 0;
  /// Of a regular file or a block device: its position, and how much lies after that.
  std::uint64_t start_bytes = 0;
  std::uint64_t size_bytes = 0;

  [[nodiscard]] bool seekable() const { return S_ISREG(type) || S_ISBLK(type); }
};

Result<File> open_file(const std::string& path, const std::string& name, int flags) {
  const int standard = flags == O_RDONLY ? STDIN_FILENO : STDOUT_FILENO;
  File file{name, os::Fd(path == "-" ? fcntl(standard, F_DUPFD_CLOEXEC, 0)
                                     : open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY, 0666))};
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

class FileSource final : public CopySource {
 public:
  explicit FileSource(File file) : file_(std::move(file)) {}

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

 private:
  [[nodiscard]] std::uint64_t left_bytes() const { return file_.size_bytes - next_bytes_; }
  [[nodiscard]] off_t position() const { return file_.start_bytes + next_bytes_; }

  /// Smaller holes are read, and found again as zeros.
  [[nodiscard]] std::uint64_t hole_bytes() const {
    off_t data = lseek(file_.fd.get(), position(), SEEK_DATA);
    if (data < 0 && errno == ENXIO) data = lseek(file_.fd.get(), 0, SEEK_END);
    const std::uint64_t size = std::max<off_t>(data - position(), 0);
    return round_down(std::min({size, left_bytes(), kLargestHoleBytes}), kChunkUnitBytes);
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

  File file_;
  std::uint64_t next_bytes_ = 0;
};

class StreamSource final : public CopySource {
 public:
  explicit StreamSource(File file) : file_(std::move(file)) {}

  Result<> start(Chunk& chunk) override {
    chunk.offset_bytes = next_bytes_;
    chunk.size_bytes = 0;
    while (chunk.size_bytes < kChunkBytes && next_bytes_ < end_bytes_ && !cancelled_) {
      if (!os::wait_readable(file_.fd.get(), std::chrono::milliseconds(100))) continue;
      const ssize_t got = read(file_.fd.get(), chunk.data + chunk.size_bytes,
                               std::min(kChunkBytes - chunk.size_bytes, end_bytes_ - next_bytes_));
      if (got < 0 && (errno == EINTR || errno == EAGAIN)) continue;
      if (got < 0) return fail_errno("cannot read {}", file_.name);
      if (got == 0) end_bytes_ = next_bytes_;
      chunk.size_bytes += got;
      next_bytes_ += got;
    }
    return {};
  }
  void end_after(std::uint64_t size_bytes) override { end_bytes_ = size_bytes; }
  void cancel() override { cancelled_ = true; }

 private:
  File file_;
  std::uint64_t next_bytes_ = 0;
  std::uint64_t end_bytes_ = UINT64_MAX;
  std::atomic<bool> cancelled_ = false;
};

/// Writes every byte, in order, from the descriptor's position on.
class StreamDestination : public CopyDestination {
 public:
  explicit StreamDestination(File file) : file_(std::move(file)) {}

  Result<> start(Chunk& chunk) override {
    return chunk.hole ? put_zeros(chunk.size_bytes) : put({chunk.data, chunk.size_bytes});
  }
  [[nodiscard]] std::optional<std::uint64_t> size_bytes() const override {
    return S_ISBLK(file_.type) ? std::optional(file_.size_bytes) : std::nullopt;
  }
  Result<> commit(std::uint64_t /*size_bytes*/) override {
    if (file_.seekable() && fsync(file_.fd.get()) != 0) {
      return fail_errno("cannot sync {}", file_.name);
    }
    return {};
  }

 protected:
  Result<> put(Bytes bytes) {
    while (!bytes.empty()) {
      const ssize_t done = write(file_.fd.get(), bytes.data(), bytes.size());
      if (done >= 0) {
        bytes = bytes.subspan(done);
      } else if (errno == EAGAIN) {
        pollfd room{file_.fd.get(), POLLOUT, 0};
        poll(&room, 1, -1);
      } else if (errno != EINTR) {
        return fail_errno("cannot write {}", file_.name);
      }
    }
    return {};
  }

  Result<> put_zeros(std::uint64_t size_bytes) {
    for (std::uint64_t done = 0; done < size_bytes; done += zeros_.size()) {
      FARBLOCK_TRY(put({zeros_.data(), std::min<std::uint64_t>(zeros_.size(), size_bytes - done)}));
    }
    return {};
  }

  File file_;

 private:
  std::vector<std::byte> zeros_ = std::vector<std::byte>(kChunkUnitBytes);
};

/// Leaves holes. It writes in place and cuts a file only at the end, so that nothing is lost even
/// if the source is this very file, reached through a server that does not lock it.
class FileDestination final : public StreamDestination {
 public:
  using StreamDestination::StreamDestination;

  Result<> start(Chunk& chunk) override {
    return for_each_run(chunk, 1, [this](const Run& run) -> Result<> {
      if (run.data == nullptr && reads_as_zeros(run)) return {};
      if (lseek(file_.fd.get(), static_cast<off_t>(run.offset_bytes), SEEK_SET) < 0) {
        return fail_errno("cannot seek in {}", file_.name);
      }
      return run.data == nullptr ? put_zeros(run.size_bytes) : put({run.data, run.size_bytes});
    });
  }

  Result<> commit(std::uint64_t size_bytes) override {
    if (S_ISBLK(file_.type)) return StreamDestination::commit(size_bytes);
    if (ftruncate(file_.fd.get(), static_cast<off_t>(size_bytes)) != 0) {
      return fail_errno("cannot set the size of {}", file_.name);
    }
    FARBLOCK_TRY(StreamDestination::commit(size_bytes));
    return sync_folder();
  }

 private:
  /// Makes it so, if that takes no write.
  bool reads_as_zeros(const Run& run) {
    return run.offset_bytes >= file_.size_bytes ||
           fallocate(file_.fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                     static_cast<off_t>(run.offset_bytes), static_cast<off_t>(run.size_bytes)) == 0;
  }

  /// A new file's name is durable only with its folder. Not every folder can be opened or synced.
  Result<> sync_folder() {
    std::error_code ignored;
    const auto folder = std::filesystem::canonical(file_.name, ignored).parent_path();
    const os::Fd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (fd && fsync(fd.get()) != 0 && errno != EINVAL) {
      return fail_errno("cannot sync the folder of {}", file_.name);
    }
    return {};
  }
};

/// Targets and QEMU lock bytes of the files that they use; a lock on all bytes meets any of those.
Result<> lock(const File& file) {
  struct flock whole {};
  whole.l_type = F_WRLCK;
  if (fcntl(file.fd.get(), F_OFD_SETLK, &whole) == 0 || (errno != EAGAIN && errno != EACCES)) {
    return {};
  }
  return fail(Errc::kBusy,
              "{} is in use by a target, a VM or another copy; stop that, or copy to the volume's "
              "address",
              file.name);
}

}  // namespace

Result<std::unique_ptr<CopySource>> open_file_source(const std::string& path,
                                                     const std::string& name) {
  auto file = open_file(path, name, O_RDONLY);
  FARBLOCK_TRY(file);
  // Files such as those in /proc have content but no size.
  if (file->size_bytes == 0) return std::make_unique<StreamSource>(std::move(*file));
  return std::make_unique<FileSource>(std::move(*file));
}

Result<std::unique_ptr<CopyDestination>> open_file_destination(const std::string& path,
                                                               const std::string& name,
                                                               const FitCheck& fits) {
  std::error_code ignored;
  // On a block device, O_EXCL refuses one that is mounted.
  const int mode = std::filesystem::is_block_file(path, ignored) ? O_EXCL : O_CREAT;
  auto file = open_file(path, name, O_WRONLY | mode);
  FARBLOCK_TRY(file);
  if (S_ISBLK(file->type)) FARBLOCK_TRY(fits(file->size_bytes));
  if (!file->seekable() || path == "-")
    return std::make_unique<StreamDestination>(std::move(*file));
  FARBLOCK_TRY(lock(*file));
  return std::make_unique<FileDestination>(std::move(*file));
}

}  // namespace farblock::tools
