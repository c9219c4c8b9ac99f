// Tells `touch` from a write, which a file's times alone cannot.
#pragma once

#include <memory>

namespace farblock::volume {

/// The kernel's reports of what is done to one open file. Where there are none, as when the user
/// has no inotify instance left, nothing counts as `touch`. Thread: one at a time.
class FileEvents {
 public:
  /// `fd` must outlive it.
  explicit FileEvents(int fd);
  ~FileEvents() { stop(); }
  FileEvents(const FileEvents&) = delete;
  FileEvents& operator=(const FileEvents&) = delete;

  /// Forgets all earlier events. Stop before writing the file, or each write is reported.
  void start();
  void stop();

  /// Whether its attributes were set since the last call, and no write was reported since start().
  /// A write through a mapping is never reported.
  [[nodiscard]] bool take_attribute_change();

 private:
  struct Instance;
  const int fd_;
  std::shared_ptr<Instance> instance_;
  int watch_ = -1;
};

}  // namespace farblock::volume
