// Name lookups for callers that must not block on a name server that does not answer.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "os/clock.h"
#include "os/socket/socket.h"

namespace farblock::os {

using OnResolved = std::function<void(const Result<std::vector<IpAddress>>&)>;

/// Unless it fails, calls `on_resolved` with the result of resolve(), on another thread. Concurrent
/// requests for one name share a lookup, and no name waits for another.
Result<> resolve_in_background(const std::string& host, std::uint16_t port, OnResolved on_resolved);

/// As resolve(). Errors: also lookup_timed_out().
Result<std::vector<IpAddress>> resolve_within(const std::string& host, std::uint16_t port,
                                              Duration timeout);

/// A kTimedOut that names the name server as the cause.
Error lookup_timed_out(const std::string& host, Duration timeout);

}  // namespace farblock::os
