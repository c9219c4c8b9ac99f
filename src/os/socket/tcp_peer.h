// Which local user is at the other end of a TCP connection.
#pragma once

#include <sys/types.h>

#include <optional>

#include "os/socket/socket.h"

namespace farblock::os {

/// The user who made the socket at `peer` that is connected to `own`. Nothing if no process has
/// such a socket in our network namespace, if our user namespace does not know the user, or if the
/// kernel does not tell.
std::optional<uid_t> tcp_peer_user(const IpAddress& own, const IpAddress& peer);

bool is_own_user_or_root(std::optional<uid_t> user);

}  // namespace farblock::os
