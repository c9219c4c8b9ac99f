// The settings that both daemons have, and how flags and a configuration file combine.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "farblock/fabric_memory.h"
#include "os/socket/socket.h"
#include "service/config/setting_table.h"

namespace farblock::service {

/// A daemon's command line. It is kept, because each reload combines it with the file again.
struct Invocation {
  std::string config_file;   ///< Empty if there is none.
  std::vector<Entry> flags;  ///< Each replaces the file's setting of the same name.
  bool check_only = false;   ///< The daemon validates its settings, and creates nothing.
};

struct ProcessSettings {
  /// One worker is pinned to each. If it is empty, there are up to four unpinned workers.
  std::vector<unsigned> cpus;
  bool busy_poll = false;  ///< The workers never sleep.
  fabric::DomainOptions fabric;
  os::SocketAccess sockets;
  LogLevel log_level = LogLevel::kInfo;
  std::string metrics;  ///< The address of the metrics port. Empty if there is none.
  /// The values that were given for each setting that only a restart can change.
  std::map<std::string, std::vector<std::string>> restart_only;
};

/// Declares --device and the other RDMA settings, under a heading of their own.
void declare_rdma_settings(SettingTable& table, fabric::DomainOptions& into);
void declare_process_settings(SettingTable& table, ProcessSettings& into);

/// Declares --config, --check and each of a daemon's `settings` in `flags`. These flags only record
/// their values in `into`, so the variables of `settings` may be destroyed after the call.
void declare_daemon_flags(SettingTable& flags, const SettingTable& settings, Invocation& into);

/// Stores the file's entries and the flags through `table`, and fills in `process.restart_only`.
Result<> store_invocation(const SettingTable& table, const Invocation& invocation,
                          ProcessSettings& process);

/// Returns the names of the settings that differ and that only a restart can change.
std::vector<std::string> needing_restart(const ProcessSettings& running,
                                         const ProcessSettings& wanted);

/// Returns the transport that a bare port or HOST:PORT means.
inline const char* implied_scheme(const fabric::DomainOptions& fabric) {
  return fabric.device.empty() ? "tcp" : "rdma";
}

}  // namespace farblock::service
