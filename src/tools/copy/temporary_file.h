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
  /// Empty, with mode 0600, in the folder of `place`: an absolute path with no symbolic link.
  static Result<std::unique_ptr<TemporaryFile>> create(std::filesystem::path place);
  explicit TemporaryFile(std::filesystem::path place) : place_(std::move(place)) {}
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  [[nodiscard]] int fd() const { return fd_.get(); }

  /// Moves it to its place in one step, and makes the name durable. Sync its data first.
  /// Errors: kBusy if the file there is not that of `old_fd`, which is -1 for none.
  Result<> publish(int old_fd);

 private:
  void choose_hidden_name();
  Result<> sync_folder() const;

  std::filesystem::path place_;
  std::string hidden_path_;  // Empty while it has no name.
  os::Fd fd_;
};

}  // namespace farblock::tools
