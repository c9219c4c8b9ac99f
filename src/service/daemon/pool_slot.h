// A running target's pool, kept in step with its settings.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "service/config/target_settings.h"
#include "service/daemon/reloader.h"
#include "target/pool/pool_service.h"

namespace farblock::service {

/// Thread: one at a time.
class PoolSlot {
 public:
  /// Returns the pool for a target that is about to start, or null if the settings have none.
  Result<std::shared_ptr<target::PoolService>> open(const TargetSettings& settings,
                                                    const std::string& state_folder,
                                                    const LogCallback& sink);
  /// Errors: kBusy if a new configured volume would hide one of the pool that is in use.
  [[nodiscard]] Result<> check_reload(const TargetSettings& wanted, target::VolumeHost& host) const;
  /// Call it when the volumes and keys have been reloaded.
  void reload(const TargetSettings& wanted, const std::stop_token& stop, Changes& changes);

 private:
  target::PoolConfig config_of(const ConfiguredPool& pool, const TargetSettings& settings);

  std::optional<ConfiguredPool> running_;
  std::shared_ptr<target::PoolService> service_;
  // By name. A configured volume keeps its storage until it is removed, whatever a reload says.
  std::multimap<std::string, volume::Spec> configured_;
};

}  // namespace farblock::service
