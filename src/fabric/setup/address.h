// Fabric addresses as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "farblock/fabric.h"
#include "os/socket/socket.h"

namespace farblock::fabric {

/// SCHEME://HOST[:PORT], SCHEME://@TEXT or shm:SOCKET, with no volume.
struct Address {
  std::string scheme;  ///< In lower case.
  std::string host;    ///< Without brackets. Empty if there is a path.
  std::uint16_t port = kDefaultPort;
  std::string path;

  /// Errors: kInvalidArgument, in one line that shows the right form.
  static Result<Address> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
};

struct HostAndPort {
  std::string host;  ///< Without brackets.
  std::uint16_t port;
};

/// Parses HOST[:PORT]. An error's message says what is wrong, and reads on from "the address".
Result<HostAndPort> parse_host_and_port(std::string_view text, std::uint16_t default_port);

/// Parses ConnectOptions::source. With no port, the port is 0. Errors: kInvalidArgument.
Result<os::IpAddress> parse_source(const std::string& text);

}  // namespace farblock::fabric
