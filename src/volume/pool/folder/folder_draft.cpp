#include "volume/pool/folder/folder_draft.h"

#include <cstdio>
#include <limits>

#include "os/error.h"
#include "os/file.h"
#include "os/text/units.h"
#include "volume/file/file.h"
#include "volume/file/image_lock.h"
#include "volume/pool/folder/settings_file.h"

namespace farblock::volume {
namespace {

constexpr Duration kWaitForOtherTarget = std::chrono::seconds(5);

Failure name_is_taken(const OpenFolder& folder, const std::string& name) {
  return fail(Errc::kBusy, "{} has something else of the name {}; choose another name",
              folder.path(), name);
}

// The file has a name from the start, because NFS has no O_TMPFILE.
class FolderDraft final : public Draft {
 public:
  FolderDraft(OpenFolder folder, os::Fd lock, PoolEntry entry)
      : folder_(std::move(folder)), lock_(std::move(lock)), entry_(std::move(entry)) {}

  ~FolderDraft() override {
    const bool is_ours = has_work_name();
    file_.reset();  // NFS keeps a deleted file that is open.
    if (is_ours) folder_.discard_work(entry_.name);
  }

  Result<> start() {
    const std::string& name = entry_.name;
    folder_.discard_work(name);
    if (may_have_entry(folder_.root(), name)) return name_is_taken(folder_, name);
    file_.reset(openat(folder_.work(), name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
                       S_IRUSR | S_IWUSR));
    if (!file_) return fail_errno("cannot make a file in {}", folder_.path());
    errno = EFBIG;
    if (std::cmp_greater(entry_.size_bytes, std::numeric_limits<off_t>::max()) ||
        ftruncate(fd(), static_cast<off_t>(entry_.size_bytes)) != 0) {
      if (errno != EFBIG) return fail_errno("cannot make a file in {}", folder_.path());
      return fail(Errc::kNoSpace, "a file in {} cannot be {} long; give a smaller size",
                  folder_.path(), format_size(entry_.size_bytes));
    }
    return entry_.settings.direct ? check_direct() : Result<>();
  }

  Result<> write(std::uint64_t offset_bytes, Bytes data) override {
    while (!data.empty()) {
      const ssize_t done = TEMP_FAILURE_RETRY(
          pwrite(fd(), data.data(), data.size(), static_cast<off_t>(offset_bytes)));
      if (done < 0) return fail_errno("cannot write to {}", folder_.path());
      data = data.subspan(done);
      offset_bytes += done;
    }
    return {};
  }

  [[nodiscard]] int fd() const override { return file_.get(); }

  Result<> commit() override {
    const std::string& name = entry_.name;
    if (fsync(fd()) != 0) return fail_errno("cannot write to {}", folder_.path());
    if (std::cmp_not_equal(lseek(fd(), 0, SEEK_END), entry_.size_bytes) || !has_work_name()) {
      return fail(Errc::kIo, "the unfinished file of {} was changed or removed; repeat the command",
                  name);
    }
    if (may_have_entry(folder_.root(), name)) return name_is_taken(folder_, name);
    FARBLOCK_TRY(SettingsFile::create(folder_, name, entry_.settings, fd()));
    // Keeps other programs from writing it by mistake. Some filesystems have no modes.
    if (entry_.settings.is_snapshot) fchmod(fd(), S_IRUSR);
    if (!give_name()) {
      if (errno != EEXIST) return fail_errno("cannot name a file in {}", folder_.path());
      unlinkat(folder_.hidden(), name.c_str(), 0);
      return name_is_taken(folder_, name);
    }
    return sync_folder(folder_.root());
  }

 private:
  // Otherwise the volume would be made, and could never be opened.
  [[nodiscard]] Result<> check_direct() const {
    FARBLOCK_TRY(File::open({.kind = Kind::kFile,
                             .path = folder_.work_path(entry_.name),
                             .block_size_bytes = entry_.settings.block_size_bytes,
                             .direct = true,
                             .raw = true}));
    return {};
  }

  [[nodiscard]] bool has_work_name() const {
    struct stat own {};
    struct stat named {};
    return fstat(fd(), &own) == 0 &&
           fstatat(folder_.work(), entry_.name.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
           own.st_ino == named.st_ino;
  }

  // Replaces no file that an operator has put there meanwhile, if the filesystem can promise that.
  [[nodiscard]] bool give_name() const {
    const char* const name = entry_.name.c_str();
    if (renameat2(folder_.work(), name, folder_.root(), name, RENAME_NOREPLACE) == 0) return true;
    if (errno != EINVAL && errno != ENOSYS) return false;
    // As on NFS. The destructor removes the first name.
    if (linkat(folder_.work(), name, folder_.root(), name, 0) == 0) return true;
    if (errno != EPERM && errno != EOPNOTSUPP && errno != ENOSYS) return false;
    return renameat(folder_.work(), name, folder_.root(), name) == 0;
  }

  const OpenFolder folder_;
  const os::Fd lock_;
  const PoolEntry entry_;
  os::Fd file_;
};

}  // namespace

Result<std::unique_ptr<Draft>> begin_in_folder(OpenFolder folder, const PoolEntry& entry) {
  FARBLOCK_TRY(folder.make_hidden());
  auto lock = folder.lock(entry.name, kWaitForOtherTarget);
  FARBLOCK_TRY(lock);
  auto draft = std::make_unique<FolderDraft>(std::move(folder), std::move(*lock), entry);
  FARBLOCK_TRY(draft->start());
  return std::unique_ptr<Draft>(std::move(draft));
}

// Deleting is how a full filesystem gets space, so it goes on without what would need some.
Result<> remove_from_folder(OpenFolder folder, const std::string& name) {
  os::Fd lock;
  Result<> locked = folder.make_hidden();
  if (locked) locked = assign(lock, folder.lock(name, kWaitForOtherTarget));
  if (!locked && locked.error().code != Errc::kNoSpace) return locked;
  if (lock) folder.discard_work(name);

  // Its locks keep others from opening it until it has lost its name.
  os::Fd file(openat(folder.root(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!file) return fail_errno("cannot open {}/{}", folder.path(), name);
  if (const Result<> unused = lock_image(file.get(), true); !unused) {
    return fail(unused.error(), "it is in use");
  }
  const bool moved =
      lock && renameat(folder.root(), name.c_str(), folder.work(), name.c_str()) == 0;
  if (!moved && unlinkat(folder.root(), name.c_str(), 0) != 0) {
    return fail_errno("cannot remove {}/{}", folder.path(), name);
  }
  file.reset();
  FARBLOCK_TRY(sync_folder(folder.root()));
  unlinkat(folder.hidden(), name.c_str(), 0);
  if (moved) unlinkat(folder.work(), name.c_str(), 0);
  return {};
}

}  // namespace farblock::volume
