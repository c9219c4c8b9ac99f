// Where admin sockets are, and what they are called.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace farblock::service {

struct AdminSocket {
  std::string path;
  std::string kind;  ///< "target" or "bridge".
  std::uint64_t pid = 0;
};

/// Returns a file name that no other daemon has, not even in another PID namespace.
std::string new_admin_socket_name(const std::string& kind);

/// Returns the sockets of running daemons in `folder`, and removes those of daemons that exited.
std::vector<AdminSocket> scan_admin_sockets(const std::string& folder);

struct FoundDaemons {
  std::vector<AdminSocket> sockets;     ///< Targets first, then by process id.
  std::vector<std::string> unreadable;  ///< Folders that this user may not look into.
};

/// Scans the runtime folder and its sub-folders. Unless the environment names a private runtime
/// folder, it scans all the usual ones, including /run/farblock. It creates no folder.
FoundDaemons find_daemons();

}  // namespace farblock::service
