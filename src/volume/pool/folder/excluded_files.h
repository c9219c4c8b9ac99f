// The files that a pool must not take for volumes: the target's keys, settings and other volumes.
#pragma once

#include <sys/stat.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace farblock::volume {

/// Thread: any.
class ExcludedFiles {
 public:
  /// Waits for a second at most. A file on a filesystem that hangs is added when that answers.
  void replace(const std::string& folder, const std::vector<std::string>& paths);
  /// Whether the entry `name` of the folder is one of them, by its path or as a hard link.
  [[nodiscard]] bool contains(const std::string& name, const struct stat& status) const;

 private:
  struct Found;

  mutable std::mutex mutex_;
  std::shared_ptr<Found> found_;
};

}  // namespace farblock::volume
