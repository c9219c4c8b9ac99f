// What both daemons do as processes: limits, first log lines, readiness, signals and stopping.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "service/config/process_settings.h"
#include "service/daemon/reloader.h"
#include "service/status.h"

namespace farblock::service {

/// Raises the limit on descriptors, makes SIGHUP wait for serve(), opens the log, and logs the
/// version and the settings that both daemons have.
LogCallback begin(std::string_view kind, const Invocation& invocation,
                  const ProcessSettings& settings);

/// From now on SIGINT and SIGTERM wait for serve(). Call it before anything starts that needs
/// stopping, or a library's threads, which would otherwise take them.
void hold_stop_signals();

/// A daemon that has started.
struct Daemon {
  std::string kind;                    ///< "target" or "bridge".
  std::vector<std::string> addresses;  ///< For the `ready` line.
  StatusSource status;
  Reload reload;
  /// Within the limit that it gets. No reload is under way, or starts after it.
  std::function<Result<>(Duration)> stop;
};

/// Opens the admin socket and the metrics port, says that it is ready, reloads at each SIGHUP, and
/// stops the daemon at SIGINT or SIGTERM. Does not return if that fails: what could not stop cannot
/// be destroyed either.
/// Errors: the metrics port's.
Result<> serve(const Daemon& daemon, const Invocation& invocation, const ProcessSettings& settings,
               const LogCallback& sink);

/// Lets the process end without the destructors of static objects, which threads still use.
void skip_destructors_at_exit();

}  // namespace farblock::service
