// Tells `touch` from a write with inotify, because a file's times alone cannot.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace farblock::volume {

/// The inotify events of one open file. If inotify cannot be used, for example because the user has
/// no instance left, nothing counts as `touch`. Thread: one at a time.
class FileEvents {
 public:
  /// `fd` must outlive it.
  explicit FileEvents(int fd);
  ~FileEvents() { stop(); }

  /// Forgets all earlier events. Stop before writing the file, or each write is reported.
  /// Only the first call allocates, because flushes lead here.
  void start();
  void stop();

  /// Whether its attributes were set since the last call, and no write was reported since start().
  /// A write through a mapping is never reported.
  [[nodiscard]] bool take_attribute_change();

 private:
  struct Instance;
  using Masks = std::map<int, std::uint32_t>;  // The events that each watch has reported.

  const std::string path_;
  std::shared_ptr<Instance> instance_;
  int watch_ = -1;
  Masks::node_type node_;  // Its entry for the instance's map, while it is stopped.
};

}  // namespace farblock::volume
