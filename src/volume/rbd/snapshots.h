// farblock's own snapshots of an open image, for a clone or for one reader.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "volume/rbd/image.h"

namespace farblock::volume {

class RbdConnection;

/// Keeps a snapshot. Afterwards that lasts as long as it has a clone.
class RbdSnapshot {
 public:
  RbdSnapshot(std::shared_ptr<RbdConnection> connection, std::string name);
  RbdSnapshot(const RbdSnapshot&) = delete;
  RbdSnapshot& operator=(const RbdSnapshot&) = delete;
  /// Waits a few seconds at most for the removal.
  ~RbdSnapshot();

  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  std::shared_ptr<RbdConnection> connection_;
  const std::string name_;
};

/// A part of an RbdConnection. Thread: any. Every call blocks.
class RbdSnapshots {
 public:
  explicit RbdSnapshots(RbdConnection& connection) : connection_(connection) {}

  /// Takes one moment of all writers, on any target. It waits as long as `patience` for Ceph to
  /// give up on a silent client that may be writing. `on_step` is called whenever the cluster
  /// answers. Errors: kBusy, with the remedy, if another client makes that impossible;
  /// kAccessDenied.
  Result<std::unique_ptr<RbdSnapshot>> take(
      Duration patience, const std::function<void()>& on_step = [] {});
  /// Removes those that nothing needs, also of targets that were killed. It may leave some for the
  /// next call.
  void remove_unused();

 private:
  friend class RbdSnapshot;

  Result<RbdImage::Snapshot> try_to_take(RbdImage& image, const std::string& name,
                                         bool may_use_lock);
  [[nodiscard]] std::set<std::string> kept();

  RbdConnection& connection_;
  std::mutex taking_;  // Two snapshots at once would spoil each other.
  std::mutex removing_;
  std::mutex mutex_;
  std::set<std::string> kept_;
};

}  // namespace farblock::volume
