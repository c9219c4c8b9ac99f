// The name under which a bridge's disk attaches to its target.
#pragma once

#include <cstdint>
#include <string>

namespace farblock::bridge {

/// What tells one socket from all others. Cloned hosts differ only in their boot, and containers
/// only in the socket's folder.
struct SocketOrigin {
  std::string machine_id;
  std::string boot_id;
  std::uint64_t folder_device = 0;
  std::uint64_t folder_inode = 0;
  std::string path;
};

/// Every bridge on the same socket gets the same id, so a restarted one fences its predecessor.
std::uint64_t name_id(const SocketOrigin& origin);
std::uint64_t name_id(const std::string& socket);
/// The id under which a guest holds its claim if its in-flight region has none.
std::uint64_t former_name_id(const std::string& socket);

/// The name shows the socket's file name, and does not reveal the machine id.
std::string initiator_name(const std::string& socket, std::uint64_t id);
inline std::string initiator_name(const std::string& socket) {
  return initiator_name(socket, name_id(socket));
}

}  // namespace farblock::bridge
