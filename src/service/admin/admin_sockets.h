// Where admin sockets are, and what they are called.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace farblock::service {

struct AdminSocket {
  std::string path;
  std::string kind;  ///< "target" or "bridge".
  std::uint64_t pid = 0;
};

/// A file name that no other daemon has, not even in another PID namespace.
std::string new_admin_socket_name(const std::string& kind);

/// The sockets in `folder` whose daemon lives. Those of dead daemons are removed.
std::vector<AdminSocket> sweep_admin_sockets(const std::string& folder);

struct FoundDaemons {
  std::vector<AdminSocket> sockets;  ///< Targets first, then by process id.
  std::vector<std::string> closed;   ///< Folders that this user may not look into.
};

/// Sweeps the runtime folder and those just below it. Unless the variables name a private one, it
/// sweeps all the usual ones, /run/farblock too. It creates none.
FoundDaemons find_daemons();

/// The user at the other end of a Unix socket.
std::optional<uid_t> peer_user(int socket);

}  // namespace farblock::service
