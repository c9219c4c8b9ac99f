// Keeps a machine's other users away from a loopback port that asks for no key.
#pragma once

#include <optional>
#include <string>

#include "farblock/result.h"
#include "os/socket/socket.h"

namespace farblock::target {

/// Returns the listener's IP address if the fabric address is a TCP port on loopback.
std::optional<os::IpAddress> loopback_port(const std::string& address);

/// `peer_address` is like "127.0.0.1:40312".
/// Errors: kAccessDenied, with the remedies, unless the peer surely runs as this user or as root.
Result<> check_local_user(const os::IpAddress& listener, const std::string& peer_address);

}  // namespace farblock::target
