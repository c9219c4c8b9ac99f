// A running daemon's volumes and keys, kept in step with its settings.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "service/config/process_settings.h"
#include "service/config/volume_conflicts.h"
#include "service/config/volume_settings.h"
#include "service/daemon/open_attempt.h"
#include "service/daemon/reloader.h"
#include "service/daemon/volume_slot.h"
#include "target/volume_host.h"

namespace farblock::service {

/// Returns the folder for the volumes' state files and logs it, or warns and returns "". It does
/// neither if no volume has state and none can be added by a reload or a pool.
std::string find_state_folder(const ServedVolumes& settings, const Invocation& invocation,
                              const LogCallback& sink, bool has_pool = false);

/// Thread: one at a time.
class VolumeSet {
 public:
  struct PendingVolume {
    OpenAttempt attempt;
    std::shared_ptr<volume::Volume> volume;
    bool added = false;  // The host has it already.
  };
  using Additions = std::vector<PendingVolume>;
  using SetAccess = std::function<Result<>(const target::AccessConfig&)>;

  /// In advice, a volume's address is `address_prefix` and its name.
  VolumeSet(LogCallback sink, std::string address_prefix)
      : sink_(std::move(sink)), address_prefix_(std::move(address_prefix)) {}

  /// Opens the volumes in parallel, for a host that is about to start. A volume stays pending, and
  /// is returned as a name only, if its cluster has not answered within a few seconds, or if it is
  /// a file that was served before and now fails or hangs.
  /// Errors: that of the first volume that fails in another way, or of the first one if all fail.
  /// With `must_start`, the daemon has more to serve: a new file that hangs stays pending too, and
  /// so may all volumes. Even if it fails, it adds to `created` the files that it has made.
  Result<std::vector<target::NamedVolume>> open(const ServedVolumes& settings,
                                                std::string state_folder, CreatedFiles& created,
                                                bool must_start = false);

  /// Retries the pending volumes, and adds each to `host` once it opens, until stop_retrying().
  Result<> start_retrying(target::VolumeHost& host);
  void stop_retrying();

  // A reload is open_new(), and then either undo() or commit().

  /// Opens the volumes that are new. An error changes nothing.
  Result<Additions> open_new(const ServedVolumes& wanted, const ReloadRequest& request);
  void undo(Additions& additions);
  /// Adds, removes and reopens volumes. If there is a `set_access`, it replaces keys and rights.
  void commit(const ServedVolumes& wanted, const Additions& additions, const std::stop_token& stop,
              Changes& changes, const SetAccess& set_access = {});

  /// Returns the host's status, with failed volumes marked. It is empty before start_retrying().
  /// Thread: any.
  [[nodiscard]] target::Status status() const;

 private:
  [[nodiscard]] target::VolumeHost& host() const { return *host_; }
  Result<std::vector<target::NamedVolume>> take_opened(std::vector<OpenAttempt>& attempts,
                                                       const ServedVolumes& settings,
                                                       bool must_start);
  /// A null `slot` removes the volume's slot.
  void set_slot(const std::string& name, std::unique_ptr<VolumeSlot> slot);
  void add_open_slot(const VolumeSettings& settings, const std::shared_ptr<volume::Volume>& volume);
  [[nodiscard]] bool keeps(const VolumeSettings& wanted) const;
  Result<> refuse_served_files(const std::vector<const VolumeSettings*>& volumes,
                               FileMatch match) const;
  Result<> refuse_loss(const ServedVolumes& wanted, const ReloadRequest& request) const;
  [[nodiscard]] Failure explain_open_failure(const VolumeSettings& volume, const Error& cause,
                                             const ServedVolumes& wanted) const;
  Result<> refuse_new_rights(const VolumeSettings& volume,
                             const target::AccessConfig& wanted) const;
  Result<> add_early(Additions& additions, const target::AccessConfig& wanted);
  void remove_old(const ServedVolumes& wanted, const Additions& additions, Changes& changes);
  void apply_limits(const VolumeSettings& wanted, const target::Status& status,
                    Changes& changes) const;
  void note_unapplied(const VolumeSettings& wanted, const target::Status& status,
                      Changes& changes) const;
  void reopen_if_damaged(const VolumeSettings& volume, const std::stop_token& stop,
                         Changes& changes);
  bool replace_access(const target::AccessConfig& wanted, const SetAccess& set_access,
                      Changes& changes);

  LogCallback sink_;
  std::string address_prefix_;
  std::atomic<target::VolumeHost*> host_ = nullptr;
  target::AccessConfig access_;
  std::string state_folder_;
  mutable std::mutex slots_mutex_;  // For changing `slots_`, and for status().
  std::map<std::string, std::unique_ptr<VolumeSlot>> slots_;
};

}  // namespace farblock::service
