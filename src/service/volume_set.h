// A running target's volumes and keys, kept in step with its settings.
#pragma once

#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "service/daemons.h"
#include "service/reloader.h"
#include "service/volume_opening.h"
#include "service/volume_slot.h"
#include "target/target.h"

namespace farblock::service {

/// Thread: one at a time.
class VolumeSet {
 public:
  explicit VolumeSet(LogCallback sink) : sink_(std::move(sink)) {}

  /// Opens all at once, for Target::start(). One whose cluster has not answered within a few
  /// seconds comes as a name only.
  /// Errors: that of the first volume that is plainly wrong.
  Result<std::vector<target::NamedVolume>> open(const TargetSettings& settings);

  /// Goes on trying to open the rest, and hands them to `target`, until release().
  Result<> attach(target::Target& target);
  void release();

  /// Adds and removes volumes, and replaces keys and rights. After an error nothing has changed.
  Result<Changes> update(const TargetSettings& wanted, const std::stop_token& stop);

 private:
  /// A volume that a reload brings.
  struct Arrival {
    VolumeOpening attempt;
    std::shared_ptr<volume::Volume> volume;
    bool added = false;
  };

  [[nodiscard]] bool keeps(const VolumeSettings& wanted) const;
  Result<> refuse_served_file(const VolumeSettings& volume) const;
  Result<> refuse_handover(const VolumeSettings& volume, const target::Access& wanted) const;
  Result<> add_early(std::vector<Arrival>& arrivals, const target::Access& wanted);
  Result<std::vector<Arrival>> bring_new(const TargetSettings& wanted, const std::stop_token& stop);
  void remove_old(const TargetSettings& wanted, const std::vector<Arrival>& arrivals,
                  Changes& changes);
  bool replace_access(const target::Access& wanted, Changes& changes);

  LogCallback sink_;
  target::Target* target_ = nullptr;
  target::Access access_;
  std::map<std::string, std::unique_ptr<VolumeSlot>> slots_;
};

}  // namespace farblock::service
