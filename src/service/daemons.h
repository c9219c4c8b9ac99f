// The two daemons, from their settings to the end of the process.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bridge/bridge.h"
#include "farblock/fabric_memory.h"
#include "farblock/result.h"
#include "volume/spec.h"

namespace farblock::service {

struct VolumeSettings {
  std::string name;
  volume::Spec spec;
};

struct TargetSettings {
  std::vector<std::string> listen;  ///< Fabric addresses.
  std::vector<VolumeSettings> volumes;
  /// One pinned worker for each. Empty: up to four unpinned workers.
  std::vector<unsigned> cpus;
  fabric::DomainOptions fabric;
  LogLevel log_level = LogLevel::kInfo;
};

struct BridgeSettings {
  bridge::Settings bridge;  ///< Its log callback is replaced.
  LogLevel log_level = LogLevel::kInfo;
  std::vector<std::string> warnings;  ///< About the settings, for the log.
};

// Thread: the process's only one. Each prints `ready ADDRESS...` on standard output, serves until
// SIGINT or SIGTERM, and returns once it has stopped. If stopping fails or takes more than 4 s, it
// logs why and ends the process with status 1.
// Errors: kInvalidArgument if the settings are wrong in themselves, and then nothing was touched.

Result<> run_target(const TargetSettings& settings);
Result<> run_bridge(const BridgeSettings& settings);

}  // namespace farblock::service
