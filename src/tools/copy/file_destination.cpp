// A file, a block device or a stream as the destination of a copy.
#include <fcntl.h>
#include <linux/magic.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "os/bytes.h"
#include "os/error.h"
#include "os/file.h"
#include "tools/copy/copy_end.h"
#include "tools/copy/open_file.h"
#include "tools/copy/temporary_file.h"

namespace farblock::tools {
namespace {

/// Writes every byte, in order, from the descriptor's position on.
class StreamDestination : public CopyDestination {
 public:
  explicit StreamDestination(OpenFile file) : file_(std::move(file)) {}

  Result<> start(Chunk& chunk) override {
    return write_run({chunk.offset_bytes, chunk.size_bytes, chunk.hole ? nullptr : chunk.data});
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
  /// Writes at the descriptor's position, whatever the run's offset.
  Result<> write_run(const Run& run) {
    for (std::uint64_t done = 0; done < run.size_bytes; done += kChunkBytes) {
      const Bytes part(run.data == nullptr ? zeros_.data() : run.data + done,
                       std::min<std::uint64_t>(kChunkBytes, run.size_bytes - done));
      if (!os::write_all(file_.fd.get(), part)) return fail_errno("cannot write {}", file_.name);
    }
    return {};
  }

  OpenFile file_;

 private:
  std::vector<std::byte> zeros_ = std::vector<std::byte>(kChunkBytes);
};

/// Writes in place and leaves holes. A file is cut to the source's size only at the end.
class FileDestination : public StreamDestination {
 public:
  using StreamDestination::StreamDestination;

  Result<> start(Chunk& chunk) override {
    FARBLOCK_TRY(for_each_run(chunk, 1, [this](const Run& run) -> Result<> {
      if (run.data == nullptr && reads_as_zeros(run)) return {};
      if (lseek(file_.fd.get(), static_cast<off_t>(run.offset_bytes), SEEK_SET) < 0) {
        return fail_errno("cannot seek in {}", file_.name);
      }
      unwritten_bytes_ += run.size_bytes;
      return write_run(run);
    }));
    if (unwritten_bytes_ >= kWriteBehindBytes) write_behind(chunk.offset_bytes + chunk.size_bytes);
    return {};
  }

  Result<> commit(std::uint64_t size_bytes) override {
    if (S_ISREG(file_.type) && ftruncate(file_.fd.get(), static_cast<off_t>(size_bytes)) != 0) {
      return fail_errno("cannot set the size of {}", file_.name);
    }
    return StreamDestination::commit(size_bytes);
  }

 private:
  static constexpr std::uint64_t kWriteBehindBytes = 8 * kMiB;

  /// Has the disk work during the copy, and not only in the final sync, which reports any error.
  void write_behind(std::uint64_t end_bytes) {
    sync_file_range(file_.fd.get(), static_cast<off_t>(behind_bytes_),
                    static_cast<off_t>(end_bytes - behind_bytes_), SYNC_FILE_RANGE_WRITE);
    behind_bytes_ = end_bytes;
    unwritten_bytes_ = 0;
  }

  /// Whether the run lies beyond the old end of the file, or a hole could be punched for it.
  bool reads_as_zeros(const Run& run) {
    return run.offset_bytes >= file_.size_bytes ||
           fallocate(file_.fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                     static_cast<off_t>(run.offset_bytes), static_cast<off_t>(run.size_bytes)) == 0;
  }

  std::uint64_t behind_bytes_ = 0;     // The disk has been started on all before this offset.
  std::uint64_t unwritten_bytes_ = 0;  // The data after it.
};

/// Writes a temporary file, which takes the destination's name once it is whole and durable.
class AtomicDestination final : public FileDestination {
 public:
  AtomicDestination(OpenFile file, std::unique_ptr<TemporaryFile> temporary, OpenFile old)
      : FileDestination(std::move(file)), temporary_(std::move(temporary)), old_(std::move(old)) {}

  Result<> commit(std::uint64_t size_bytes) override {
    // A pipe is empty when the command before it fails.
    if (size_bytes == 0 && old_.size_bytes != 0) {
      return fail(Errc::kIo,
                  "the source is empty, so {} is left as it was; add --in-place to empty it",
                  file_.name);
    }
    FARBLOCK_TRY(FileDestination::commit(size_bytes));
    return temporary_->publish(old_.fd.get());
  }
  [[nodiscard]] bool is_atomic() const override { return true; }

 private:
  std::unique_ptr<TemporaryFile> temporary_;
  OpenFile old_;  // Open and locked, if there is one.
};

Failure in_use(const std::string& name) {
  return fail(Errc::kBusy,
              "{} is in use by a target, a VM or another program; stop that, or copy to the "
              "volume's address",
              name);
}

/// Targets and QEMU lock bytes of the files that they use; a lock on all bytes conflicts with any.
/// With `only_test` it takes no lock: on standard output, one would last as long as the shell's.
Result<> lock(const OpenFile& file, bool only_test = false) {
  struct flock whole {};
  whole.l_type = F_WRLCK;
  const bool done = fcntl(file.fd.get(), only_test ? F_OFD_GETLK : F_OFD_SETLK, &whole) == 0;
  const bool locked =
      only_test ? done && whole.l_type != F_UNLCK : !done && (errno == EAGAIN || errno == EACCES);
  return locked ? in_use(file.name) : Result<>();
}

/// Whether symbolic links lead from `path` to an open descriptor, as from /dev/stdout. Whoever
/// holds it expects the data in that very file.
bool names_descriptor(std::filesystem::path path) {
  constexpr int kMaxLinks = 40;
  std::error_code failed;
  for (int links = 0; links < kMaxLinks && is_symlink(path, failed); ++links) {
    const os::Fd folder = os::open_folder_of(path, O_PATH);
    if (os::filesystem_type(folder.get()) == PROC_SUPER_MAGIC) return true;
    path = path.parent_path() / read_symlink(path, failed);
  }
  return false;
}

/// Returns the absolute path, with no symbolic link in it, of a regular file that need not exist.
Result<std::filesystem::path> resolve_file_path(const std::string& path) {
  std::error_code failed;
  const auto real_path = weakly_canonical(std::filesystem::absolute(path, failed), failed);
  if (failed) return fail(errno_error(failed.value()), "cannot open {}", path);
  if (real_path.native().starts_with("/dev/") && !real_path.native().starts_with("/dev/shm/")) {
    return fail(Errc::kNotFound, "{} is not a device, and no file is written in /dev; see lsblk",
                path);
  }
  if (is_symlink(real_path, failed)) {
    return fail(Errc::kNotFound, "{} is a symbolic link to {}, which does not exist", path,
                read_symlink(real_path, failed).native());
  }
  return real_path;
}

Result<std::unique_ptr<CopyDestination>> open_atomic(const std::filesystem::path& real_path,
                                                     const std::string& name, OpenFile old,
                                                     const Permissions& source) {
  auto temporary = TemporaryFile::create(real_path);
  Result<> ready = temporary ? Result<>() : fail(temporary.error());
  if (ready) {
    const int fd = (*temporary)->fd();
    ready = old.fd ? copy_attributes(old.fd.get(), fd) : source.apply_to(fd);
  }
  if (!ready && !old.fd) return fail(ready.error(), "cannot create {}", name);
  if (!ready) {
    return fail(ready.error().code,
                "cannot replace {} with a new file: {}; add --in-place to write over it", name,
                ready.error().message);
  }
  auto fd = os::Fd::duplicate((*temporary)->fd());
  FARBLOCK_TRY(fd);
  return std::make_unique<AtomicDestination>(OpenFile{name, std::move(*fd), S_IFREG},
                                             std::move(*temporary), std::move(old));
}

Result<std::unique_ptr<CopyDestination>> open_regular(const std::string& path,
                                                      const FileDestinationOptions& options) {
  const auto real_path = resolve_file_path(path);
  FARBLOCK_TRY(real_path);
  if (access(path.c_str(), F_OK) != 0)
    return open_atomic(*real_path, path, {}, options.permissions);

  // A loop device, or a server that takes no locks, would go on with a file that has no name.
  const os::Fd probe(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const bool held = has_writer(probe.get()).value_or(false);
  auto file = open_file(path, path, O_WRONLY);
  FARBLOCK_TRY(file);
  FARBLOCK_TRY(lock(*file));
  if (held && file->size_bytes != 0) return in_use(path);
  // An empty file that is held open, as a caller's temporary file is, has nothing to lose.
  if (options.in_place || held) return std::make_unique<FileDestination>(std::move(*file));
  return open_atomic(*real_path, path, std::move(*file), options.permissions);
}

}  // namespace

Result<std::unique_ptr<CopyDestination>> open_file_destination(
    const std::string& path, const std::string& name, const FileDestinationOptions& options) {
  struct stat status {};
  const bool exists = path != "-" && stat(path.c_str(), &status) == 0;
  if (path != "-" && (!exists || S_ISREG(status.st_mode)) && !names_descriptor(path)) {
    // Root could open it all the same.
    if (exists && (status.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) == 0) {
      return fail(
          Errc::kAccessDenied,
          "{} is read-only; name another destination, or to replace it, run `chmod u+w` on it",
          name);
    }
    return open_regular(path, options);
  }
  // On a block device, O_EXCL refuses one that is mounted.
  auto file = open_file(path, name, O_WRONLY | (S_ISBLK(status.st_mode) ? O_EXCL : 0));
  FARBLOCK_TRY(file);
  if (S_ISBLK(file->type)) FARBLOCK_TRY(options.fits(file->size_bytes));
  if (file->seekable()) FARBLOCK_TRY(lock(*file, /*only_test=*/path == "-"));
  if (!file->seekable() || path == "-") {
    return std::make_unique<StreamDestination>(std::move(*file));
  }
  return std::make_unique<FileDestination>(std::move(*file));
}

}  // namespace farblock::tools
