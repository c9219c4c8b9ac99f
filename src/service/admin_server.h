// A server for one short request and one answer on each connection: the admin socket and the
// metrics port.
#pragma once

namespace farblock::service {

/// Serves on threads of its own until it is destroyed.
class RequestServer {
 public:
  virtual ~RequestServer() = default;
};

}  // namespace farblock::service
