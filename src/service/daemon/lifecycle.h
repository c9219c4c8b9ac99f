// What both daemons do as processes: limits, first log lines, readiness, signals and stopping.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "service/admin/disk_requests.h"
#include "service/config/process_settings.h"
#include "service/daemon/reloader.h"
#include "service/status.h"

namespace farblock::service {

/// Raises the limit on descriptors, blocks SIGHUP until serve() takes it, and opens the log, which
/// it returns. It logs the version and `settings`.
LogCallback prepare_process(std::string_view kind, const Invocation& invocation,
                            const ProcessSettings& settings);

/// Blocks SIGINT and SIGTERM until serve() takes them. Call it before starting anything that must
/// be stopped cleanly, and before a library starts threads, which would receive the signals.
void block_stop_signals();

struct Daemon {
  std::string kind;                    ///< "target" or "bridge".
  std::vector<std::string> addresses;  ///< For the `ready` line.
  StatusSource status;
  Reload reload;
  /// Stops the daemon within the given time. No reload runs during or after the call.
  std::function<Result<>(Duration)> stop;
  ResizeDisk resize;  ///< Empty for a target.
  std::string pool;   ///< The name of a target's pool, or empty.
};

/// Opens the admin socket and the metrics port, announces readiness, reloads at each SIGHUP, and
/// stops the daemon at SIGINT or SIGTERM. If stopping fails it ends the process, because a daemon
/// that is still running cannot be destroyed. Errors: those of opening the metrics port.
Result<> serve(const Daemon& daemon, const Invocation& invocation, const ProcessSettings& settings,
               const LogCallback& sink);

/// Makes exit() skip the destructors of static objects, which other threads may still be using.
void skip_destructors_at_exit();

}  // namespace farblock::service
