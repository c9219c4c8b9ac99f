#include "volume/pool/folder/excluded_files.h"

#include <condition_variable>
#include <filesystem>
#include <set>

#include "os/thread/thread.h"

namespace farblock::volume {

struct ExcludedFiles::Found {
  void add(const std::string& folder, const std::filesystem::path& path) {
    struct stat status {};
    const bool exists = stat(path.c_str(), &status) == 0;
    std::error_code ignored;
    const auto real = weakly_canonical(absolute(path, ignored), ignored);
    const bool is_inside = equivalent(real.parent_path(), folder, ignored);
    const std::lock_guard lock(mutex);
    if (exists) inodes.emplace(status.st_dev, status.st_ino);
    if (is_inside) names.insert(real.filename());
    --pending;
    answered.notify_all();
  }

  std::mutex mutex;
  std::condition_variable answered;
  std::size_t pending = 0;
  std::set<std::string> names;
  std::set<std::pair<dev_t, ino_t>> inodes;
};

void ExcludedFiles::replace(const std::string& folder, const std::vector<std::string>& paths) {
  const auto found = std::make_shared<Found>();
  found->pending = paths.size();
  for (const std::string& path : paths) {
    const auto add = [found, folder, path] { found->add(folder, path); };
    if (!os::run_in_background(add)) add();
  }
  {
    std::unique_lock lock(found->mutex);
    found->answered.wait_for(lock, std::chrono::seconds(1), [&] { return found->pending == 0; });
  }
  const std::lock_guard lock(mutex_);
  found_ = found;
}

bool ExcludedFiles::contains(const std::string& name, const struct stat& status) const {
  const std::lock_guard lock(mutex_);
  if (!found_) return false;
  const std::lock_guard inner(found_->mutex);
  // A file with only one link may have got the number of a deleted one.
  return found_->names.contains(name) ||
         (status.st_nlink > 1 && found_->inodes.contains({status.st_dev, status.st_ino}));
}

}  // namespace farblock::volume
