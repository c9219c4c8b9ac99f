// The names by which a bridge's disk is known: to its target, and to its guest.
#pragma once

#include <string>

namespace farblock::bridge {

/// The same for every bridge that serves `socket` on this machine, so that a restarted one fences
/// its predecessor. It shows the socket's file name, and does not reveal the machine id.
std::string initiator_name(const std::string& socket);

/// The same on every bridge that reaches the volume by `address`.
std::string serial_number(const std::string& address, bool in_ram);

}  // namespace farblock::bridge
