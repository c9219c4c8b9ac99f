// A running target's volumes and keys, kept in step with its settings.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "service/config/target_settings.h"
#include "service/config/volume_conflicts.h"
#include "service/daemon/open_attempt.h"
#include "service/daemon/reloader.h"
#include "service/daemon/volume_slot.h"
#include "target/target.h"

namespace farblock::service {

/// Thread: one at a time.
class VolumeSet {
 public:
  explicit VolumeSet(LogCallback sink) : sink_(std::move(sink)) {}

  /// Opens the volumes in parallel, for Target::start(). A volume stays pending, and is returned as
  /// a name only, if its cluster has not answered within a few seconds, or if it is a file that was
  /// served before and now fails or hangs.
  /// Errors: that of the first volume that fails in another way, or of the first one if all fail.
  Result<std::vector<target::NamedVolume>> open(const TargetSettings& settings,
                                                std::string state_folder);

  /// Retries the pending volumes, and adds each to `target` once it opens, until stop_retrying().
  Result<> start_retrying(target::Target& target);
  void stop_retrying();

  /// Adds, removes and reopens volumes, and replaces keys and rights. An error changes nothing.
  Result<Changes> update(const TargetSettings& wanted, const ReloadRequest& request);

  /// Returns the target's status, with failed volumes marked. Thread: any, after start_retrying().
  [[nodiscard]] target::Status status() const;

 private:
  struct PendingVolume {
    OpenAttempt attempt;
    std::shared_ptr<volume::Volume> volume;
    bool added = false;  // The target has it already.
  };

  /// A null `slot` removes the volume's slot.
  void set_slot(const std::string& name, std::unique_ptr<VolumeSlot> slot);
  void add_open_slot(const VolumeSettings& settings, const std::shared_ptr<volume::Volume>& volume);
  [[nodiscard]] bool keeps(const VolumeSettings& wanted) const;
  Result<> refuse_served_files(const std::vector<const VolumeSettings*>& volumes,
                               FileMatch match) const;
  Result<> refuse_loss(const TargetSettings& wanted, const ReloadRequest& request) const;
  [[nodiscard]] Failure explain_open_failure(const VolumeSettings& volume, const Error& cause,
                                             const TargetSettings& wanted) const;
  Result<> refuse_new_rights(const VolumeSettings& volume,
                             const target::AccessConfig& wanted) const;
  Result<> add_early(std::vector<PendingVolume>& additions, const target::AccessConfig& wanted);
  Result<std::vector<PendingVolume>> open_new(const TargetSettings& wanted,
                                              const ReloadRequest& request);
  void remove_old(const TargetSettings& wanted, const std::vector<PendingVolume>& additions,
                  Changes& changes);
  void note_unapplied(const VolumeSettings& wanted, const target::Status& status,
                      Changes& changes) const;
  void reopen_if_damaged(const VolumeSettings& volume, const std::stop_token& stop,
                         Changes& changes);
  bool replace_access(const target::AccessConfig& wanted, Changes& changes);

  LogCallback sink_;
  target::Target* target_ = nullptr;
  target::AccessConfig access_;
  std::string state_folder_;
  mutable std::mutex slots_mutex_;  // For changing `slots_`, and for status().
  std::map<std::string, std::unique_ptr<VolumeSlot>> slots_;
};

}  // namespace farblock::service
