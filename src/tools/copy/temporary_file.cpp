#include "tools/copy/temporary_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "os/error.h"
#include "os/file.h"
#include "os/random.h"

namespace farblock::tools {
namespace {

std::atomic<const char*> path_to_remove{nullptr};

void remove_and_end(int signal) {
  if (const char* path = path_to_remove.load()) unlink(path);
  raise(signal);  // SA_RESETHAND has brought the default action back.
}

void remove_on_signals(const char* path) {
  path_to_remove = path;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = remove_and_end;
    action.sa_flags = SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }
}

bool is_mount_point(const std::filesystem::path& path) {
  struct statx status {};
  return statx(AT_FDCWD, path.c_str(), 0, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

}  // namespace

Result<std::unique_ptr<TemporaryFile>> TemporaryFile::create(std::filesystem::path final_path) {
  if (is_mount_point(final_path)) return fail(Errc::kBusy, "it is a mount point");
  const std::filesystem::path folder = final_path.parent_path();
  auto file = std::make_unique<TemporaryFile>(std::move(final_path));
  file->fd_.reset(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
  // It can be given a name only through /proc.
  if (file->fd_ && access(os::path_of_descriptor(file->fd()).c_str(), F_OK) == 0) return file;
  file->choose_hidden_name();
  file->fd_.reset(open(file->hidden_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600));
  if (!file->fd_) return fail_errno("cannot write in {}", folder.native());
  return file;
}

TemporaryFile::~TemporaryFile() {
  if (!hidden_path_.empty()) unlink(hidden_path_.c_str());
  path_to_remove = nullptr;
}

void TemporaryFile::choose_hidden_name() {
  hidden_path_ = final_path_.parent_path() / fmt::format(".farblock-copy-{:016x}", os::random_id());
  remove_on_signals(hidden_path_.c_str());
}

Result<> TemporaryFile::publish(int old_fd) {
  // A link cannot replace a file, so there is a hidden name for a moment in any case.
  if (hidden_path_.empty()) {
    choose_hidden_name();
    if (linkat(AT_FDCWD, os::path_of_descriptor(fd()).c_str(), AT_FDCWD, hidden_path_.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      return fail_errno("cannot create {}", final_path_.native());
    }
  }
  struct stat old {};
  struct stat present {};
  if (lstat(final_path_.c_str(), &present) == 0 &&
      (fstat(old_fd, &old) != 0 || old.st_dev != present.st_dev || old.st_ino != present.st_ino)) {
    return fail(Errc::kBusy, "another program made {} during the copy; it is left as it is",
                final_path_.native());
  }
  if (rename(hidden_path_.c_str(), final_path_.c_str()) != 0) {
    return fail_errno("cannot give the copy the name {}", final_path_.native());
  }
  path_to_remove = nullptr;
  hidden_path_.clear();
  // Not every folder can be opened or synced.
  const os::Fd folder = os::open_folder_of(final_path_);
  if (folder && fsync(folder.get()) != 0 && errno != EINVAL) {
    return fail_errno("cannot sync the folder of {}", final_path_.native());
  }
  return {};
}

}  // namespace farblock::tools
