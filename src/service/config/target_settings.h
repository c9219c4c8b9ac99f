// The target's settings.
#pragma once

#include <optional>

#include "service/config/pool_settings.h"
#include "service/config/process_settings.h"
#include "service/config/volume_settings.h"

namespace farblock::service {

struct TargetSettings : ServedVolumes {
  ProcessSettings process;
  std::vector<std::string> listen;  ///< Fabric addresses, and those of nvmf::Address.
  std::optional<ConfiguredPool> pool;
  std::vector<std::string> own_files;  ///< The configuration file and the key files.
};

void declare_target_flags(SettingTable& flags, Invocation& into);

/// Reads the configuration file and the key files, and checks them together with the flags.
/// Errors: one line that starts with the flag, or with the file and the line.
Result<TargetSettings> load_target(const Invocation& invocation);

}  // namespace farblock::service
