// A file that gets its name only when it is complete.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "os/fd.h"

namespace farblock::tools {

/// It has no name where the filesystem allows that, so that even a kill leaves nothing behind.
/// Elsewhere it has a hidden one, which the destructor, SIGINT, SIGTERM and SIGHUP remove.
/// A process may have one at a time.
class TemporaryFile {
 public:
  /// Creates it with mode 0600 in the folder of `final_path`, which is absolute and has no link.
  static Result<std::unique_ptr<TemporaryFile>> create(std::filesystem::path final_path);
  explicit TemporaryFile(std::filesystem::path final_path) : final_path_(std::move(final_path)) {}
  ~TemporaryFile();

  [[nodiscard]] int fd() const { return fd_.get(); }

  /// Renames the file to its final path in one step, and makes the name durable. Sync its data
  /// first. Errors: kBusy if the file there is not that of `old_fd`, which is -1 for none.
  Result<> publish(int old_fd);

 private:
  void choose_hidden_name();

  std::filesystem::path final_path_;
  std::string hidden_path_;  // Empty while it has no name.
  os::Fd fd_;
};

}  // namespace farblock::tools
