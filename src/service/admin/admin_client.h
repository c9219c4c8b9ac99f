// Asking daemons through their admin sockets.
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
inline constexpr std::string_view kAskConfigFile = "config";
/// The answer is a daemon's entry in `farblock status --json`.
inline constexpr std::string_view kAskStatus = "status";
/// The answer has "changes".
inline constexpr std::string_view kAskReload = "reload";
/// The same, and it may destroy data.
inline constexpr std::string_view kAskForcedReload = "reload force";

/// Asks all at once; one result for each, in their order, within `timeout`.
/// Errors: kRefused if the daemon has gone meanwhile; kTimedOut; kIo with its own words.
std::vector<Result<Json>> ask_daemons(const std::vector<AdminSocket>& daemons,
                                      std::string_view request, Duration timeout);

}  // namespace farblock::service
