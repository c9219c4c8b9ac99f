// Decides who may connect to nbdkit, and so use the volume with the plugin's key.
#pragma once

#include <farblock/result.h>
#include <sys/types.h>

#include <cstdint>

namespace farblock::nbd {

/// nbdkit tells a plugin neither where it will listen nor how it checks clients, so this reads its
/// command line. The default lets everyone in.
class ClientCheck {
 public:
  /// Call it while nbdkit is being configured.
  /// Errors: kAccessDenied if nbdkit is about to listen on the network for anyone.
  static Result<ClientCheck> for_this_server();

  /// Checks the client of the calling thread. Call it before the client's handshake.
  [[nodiscard]] Result<> admit() const;

 private:
  enum class Rule : std::uint8_t {
    kAnyone,      // TLS authenticates clients, or the one client is on a pipe.
    kUnixSocket,  // nbdkit's own socket, whose mode is for its owner alone unless that changes it.
    kOwnUser,     // A socket that nbdkit was handed; systemd's default mode for those is 0666.
  };

  Rule rule_ = Rule::kAnyone;
  uid_t first_user_ = 0;  // Before nbdkit's --user took effect.
};

}  // namespace farblock::nbd
