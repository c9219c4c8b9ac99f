// Checks and logs who can reach a listener.
#pragma once

#include <string>
#include <vector>

#include "farblock/result.h"

namespace farblock::service {

/// Checks a listener of a server that runs without --insecure. It may block on the name service,
/// and it loads UCX for a ucx address, but it opens no port. `in_file` words the remedy for TOML.
/// Errors: kInvalidArgument if UCX would use TCP, which no key protects, or if there is no key and
///   other machines can reach the address.
Result<> check_exposure(const std::string& address, bool has_key, bool in_file = false);

/// Logs what a key does and does not protect on `addresses`, or that anyone can get in.
void log_protection(const std::vector<std::string>& addresses, bool has_key,
                    const LogCallback& sink);

}  // namespace farblock::service
