// Keeps a relative path's meaning after the program has changed its working folder.
#pragma once

#include <sys/types.h>

#include <string>

namespace farblock::os {

/// Remembers the working folder in which it was made. Thread: any.
class WorkingFolder {
 public:
  WorkingFolder();

  /// Returns what a socket's `path` meant then. It stays as it is for as long as it can, because
  /// the program may have no right to pass through the folders above its own.
  [[nodiscard]] std::string resolve(const std::string& path) const;

 private:
  std::string name_;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

}  // namespace farblock::os
