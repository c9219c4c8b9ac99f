// Name lookups for those who cannot wait for a name server that is silent.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "os/clock.h"
#include "os/socket/socket.h"

namespace farblock::os {

using OnResolved = std::function<void(const Result<std::vector<IpAddress>>&)>;

/// Calls `on_resolved` with what resolve() gives, on another thread, unless this fails. Those who
/// ask for the same name meanwhile share one lookup, and no name waits for another.
Result<> resolve_in_background(const std::string& host, std::uint16_t port, OnResolved on_resolved);

/// As resolve(). Errors: also lookup_timed_out().
Result<std::vector<IpAddress>> resolve_within(const std::string& host, std::uint16_t port,
                                              Duration timeout);

/// A kTimedOut that blames the name server.
Error lookup_timed_out(const std::string& host, Duration timeout);

}  // namespace farblock::os
