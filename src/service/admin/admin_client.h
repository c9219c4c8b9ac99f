// Sends requests to daemons through their admin sockets.
#pragma once

#include <string_view>
#include <vector>

#include "farblock/result.h"
#include "os/clock.h"
#include "service/admin/admin_sockets.h"
#include "service/json.h"

namespace farblock::service {

// A request is one line. Its answer is one JSON object, which has "error" if it failed.

/// The answer has "config_file", unless there is none.
inline constexpr std::string_view kConfigRequest = "config";
/// The answer is a daemon's entry in `farblock status --json`.
inline constexpr std::string_view kStatusRequest = "status";
/// The answer has "changes".
inline constexpr std::string_view kReloadRequest = "reload";
/// A reload that may destroy data.
inline constexpr std::string_view kForcedReloadRequest = "reload force";

/// Sends `request` to the daemons in parallel, and returns one result for each, in their order.
/// Errors: kRefused if the daemon has exited; kTimedOut; kIo with the daemon's own message.
std::vector<Result<Json>> query_daemons(const std::vector<AdminSocket>& daemons,
                                        std::string_view request, Duration timeout);

}  // namespace farblock::service
