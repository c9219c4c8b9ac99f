#include "os/working_folder.h"

#include <sys/stat.h>

#include <filesystem>

namespace farblock::os {

WorkingFolder::WorkingFolder() {
  std::error_code ignored;  // The name is then empty, and resolve() changes nothing.
  name_ = std::filesystem::current_path(ignored);
  if (struct stat status{}; stat(".", &status) == 0) {
    device_ = status.st_dev;
    inode_ = status.st_ino;
  }
}

std::string WorkingFolder::resolve(const std::string& path) const {
  if (path.starts_with('/') || path.starts_with('@')) return path;
  struct stat now {};
  const bool is_there = stat(".", &now) == 0 && now.st_dev == device_ && now.st_ino == inode_;
  return is_there ? path : (std::filesystem::path(name_) / path).string();
}

}  // namespace farblock::os
