// The two daemons, from their settings to the end of the process.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "bridge/bridge.h"
#include "farblock/fabric_memory.h"
#include "farblock/result.h"
#include "os/socket/socket.h"
#include "service/config/setting.h"
#include "target/access_config.h"
#include "volume/spec.h"

namespace farblock::service {

/// A daemon's command line, which a reload reads again.
struct Invocation {
  std::string config_file;   ///< Empty: none.
  std::vector<Entry> flags;  ///< Each replaces the file's key of its name.
  bool check_only = false;   ///< Validate, and neither serve nor create anything.
};

/// What both daemons have.
struct ProcessSettings {
  /// One pinned worker for each. Empty: up to four unpinned workers.
  std::vector<unsigned> cpus;
  bool busy_poll = false;  ///< The workers never sleep.
  fabric::DomainOptions fabric;
  os::SocketAccess sockets;
  LogLevel log_level = LogLevel::kInfo;
  std::string metrics;  ///< Empty: off.
  /// What was given for each setting that only a restart can change.
  std::map<std::string, std::vector<std::string>> fixed;
};

struct VolumeSettings {
  std::string name;
  volume::Spec spec;
  exports::Rights rights;
  std::string place;  ///< Where it was given, for errors.
};

struct TargetSettings {
  ProcessSettings process;
  std::vector<std::string> listen;  ///< Fabric addresses.
  std::vector<VolumeSettings> volumes;
  target::AccessConfig access;
};

struct BridgeSettings {
  ProcessSettings process;
  bridge::Settings bridge;            ///< But for what `process` has, and its log.
  std::vector<std::string> warnings;  ///< About the settings, for the log.
};

// Each reads the file and the key files, and judges them together with the flags.
// Errors: one line that starts with the flag, or with the file and the line.

Result<TargetSettings> load_target(const Invocation& invocation);
/// May create the runtime folder, unless it only checks.
Result<BridgeSettings> load_bridge(const Invocation& invocation);

// Thread: the process's only one. Each prints `ready ADDRESS...` on standard output, serves until
// SIGINT or SIGTERM, and returns once it has stopped. If stopping fails or takes more than 4 s, it
// logs why and ends the process with status 1.
// Errors: kInvalidArgument if the settings are wrong in themselves, and then nothing was touched.

Result<> run_target(const Invocation& invocation);
Result<> run_bridge(const Invocation& invocation);

}  // namespace farblock::service
