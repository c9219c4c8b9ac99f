// What both daemons do as processes: limits, first log lines, the `ready` line, and stopping.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/fabric_memory.h"
#include "farblock/result.h"
#include "os/clock.h"

namespace farblock::service {

/// Raises the limit on descriptors, and logs the version and the settings that both daemons have.
void begin(std::string_view daemon, const std::vector<unsigned>& cpus,
           const fabric::DomainOptions& fabric, const LogCallback& sink);

/// From now on SIGINT and SIGTERM wait for serve(). Call it before anything starts that needs
/// stopping, or a library's threads, which would otherwise take them.
void hold_stop_signals();

/// Prints the `ready` line, sleeps until SIGINT or SIGTERM, and calls `stop` with its time limit.
/// Does not return if that fails: what could not stop cannot be destroyed either.
void serve(const std::vector<std::string>& addresses, const std::function<Result<>(Duration)>& stop,
           const LogCallback& sink);

}  // namespace farblock::service
