// The names by which a bridge's disk is known: to its target, and to its guest.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace farblock::bridge {

/// The same in every build, which std::hash does not promise.
std::uint64_t stable_hash(std::string_view bytes);

/// The same for every bridge that serves this very socket, so that a restarted one fences its
/// predecessor. Cloned hosts differ in their boot, and containers in the socket's folder.
std::uint64_t name_id(const std::string& socket);
/// The id under which a guest holds its claim if its in-flight region has none.
std::uint64_t former_name_id(const std::string& socket);

/// It shows the socket's file name, and does not reveal the machine id.
std::string initiator_name(const std::string& socket, std::uint64_t id);
inline std::string initiator_name(const std::string& socket) {
  return initiator_name(socket, name_id(socket));
}

/// The same on every bridge that reaches the volume by `address`.
std::string serial_number(const std::string& address, bool in_ram);

}  // namespace farblock::bridge
