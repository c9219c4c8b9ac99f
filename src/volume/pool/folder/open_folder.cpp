#include "volume/pool/folder/open_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>
#include <thread>

#include "os/bytes.h"
#include "os/error.h"
#include "volume/identity/storage_id.h"
#include "volume/pool/pool_spec.h"

namespace farblock::volume {
namespace {

constexpr const char* kWorkFolder = ".work";
constexpr const char* kLockFile = ".lock";

os::Fd open_subfolder(int parent, const char* name) {
  return os::Fd(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

os::Fd open_lock_file(int hidden) {
  return os::Fd(
      openat(hidden, kLockFile, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
}

Result<os::Fd> make_subfolder(int parent, const char* name) {
  if (mkdirat(parent, name, S_IRWXU) != 0 && errno != EEXIST) return fail(errno_error(errno));
  os::Fd made = open_subfolder(parent, name);
  if (!made) return fail(errno_error(errno));
  FARBLOCK_TRY(sync_folder(parent));
  return made;
}

}  // namespace

Result<OpenFolder> OpenFolder::open(const std::string& path) {
  OpenFolder folder;
  folder.path_ = path;
  folder.root_.reset(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.root_ && errno == ENOENT) {
    return fail(Errc::kNotFound, "there is no folder {}; correct the path, or mount or make it",
                path);
  }
  if (!folder.root_) return fail_errno("cannot open the folder {}", path);
  folder.hidden_ = open_subfolder(folder.root(), kHiddenFolder);
  // Without their settings the volumes would get the pool's default rights.
  if (!folder.hidden_ && errno != ENOENT) {
    return fail_errno("cannot open the folder {}/{}", path, kHiddenFolder);
  }
  if (folder.hidden_) folder.work_ = open_subfolder(folder.hidden(), kWorkFolder);
  return folder;
}

std::string OpenFolder::settings_path(const std::string& name) const {
  return fmt::format("{}/{}/{}", path_, kHiddenFolder, name);
}

std::string OpenFolder::work_path(const std::string& name) const {
  return fmt::format("{}/{}/{}/{}", path_, kHiddenFolder, kWorkFolder, name);
}

std::uint64_t OpenFolder::id() const {
  if (id_ == 0) id_ = identify(hidden()).record_id;
  return id_;
}

Result<> OpenFolder::make_hidden() {
  if (work_) return {};
  Result<> made;
  if (!hidden_) made = assign(hidden_, make_subfolder(root(), kHiddenFolder));
  if (made && !open_lock_file(hidden())) made = fail(errno_error(errno));
  if (made) made = assign(work_, make_subfolder(hidden(), kWorkFolder));
  return made ? made : fail(made.error(), "cannot write to the folder {}", path_);
}

Result<os::Fd> OpenFolder::lock(const std::string& name, Duration wait) const {
  os::Fd file = open_lock_file(hidden());
  if (!file) return fail_errno("cannot write to the folder {}", path_);
  const auto byte = static_cast<off_t>(stable_hash(name) >> 2U);
  struct flock range {
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1
  };
  // A wait in the kernel would have no end if the other target is stopped.
  const TimePoint deadline = after(os::now(), wait);
  while (fcntl(file.get(), F_OFD_SETLK, &range) != 0) {
    if (errno != EAGAIN && errno != EACCES) return fail_errno("{} gives no locks", path_);
    if (os::now() >= deadline) {
      return fail(Errc::kBusy, "another target is making or deleting {}; repeat the command later",
                  name);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return file;
}

// The file in work() goes last, since it shows that there is something to remove.
void OpenFolder::discard_work(const std::string& name) const {
  if (!may_have_entry(work(), name)) return;
  if (!may_have_entry(root(), name) && may_have_entry(hidden(), name)) {
    // A power cut must not bring the volume back without its settings.
    if (!sync_folder(root())) return;
    unlinkat(hidden(), name.c_str(), 0);
  }
  unlinkat(work(), name.c_str(), 0);
}

void OpenFolder::discard_abandoned_work() const {
  if (!work_) return;
  for (const std::string& name : pool_names_in(work()).value_or(std::vector<std::string>())) {
    if (const auto held = lock(name, Duration::zero())) discard_work(name);
  }
}

Result<std::vector<std::string>> pool_names_in(int folder) {
  os::Fd own = open_subfolder(folder, ".");
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(own ? fdopendir(own.get()) : nullptr, closedir);
  if (!listing) return fail(errno_error(errno));
  own.release();
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* const entry = readdir(listing.get());
    if (entry == nullptr) break;
    if (check_pool_name(entry->d_name)) names.emplace_back(entry->d_name);
  }
  if (errno != 0) return fail(errno_error(errno));
  return names;
}

bool may_have_entry(int folder, const std::string& name) {
  struct stat status {};
  return fstatat(folder, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 ||
         (errno != ENOENT && errno != ENAMETOOLONG);
}

Result<> sync_folder(int folder) {
  if (fsync(folder) == 0 || errno == EINVAL) return {};
  return fail_errno("cannot sync the pool's folder");
}

}  // namespace farblock::volume
