// The bridge's settings.
#pragma once

#include "bridge/bridge.h"
#include "service/config/process_settings.h"
#include "service/config/volume_settings.h"

namespace farblock::service {

struct BridgeSettings {
  ProcessSettings process;
  bridge::Settings bridge;  ///< Lacks its log and the settings that `process` holds.
  ServedVolumes local;      ///< Those of the local disks. Each is named after its disk's socket.
  std::vector<std::string> warnings;  ///< About the settings, for the log.
};

void declare_bridge_flags(SettingTable& flags, Invocation& into);

/// As load_target(). Unless the invocation only checks, this may create the runtime folder.
Result<BridgeSettings> load_bridge(const Invocation& invocation);

}  // namespace farblock::service
