// A server for one short request and one answer on each connection: the admin socket and the
// metrics port.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock::service {

/// Serves on threads of its own until it is destroyed, which waits for the answers being made. A
/// client that is slow or silent holds no thread, and its place goes to the next one who needs it.
class RequestServer {
 public:
  struct Settings {
    std::string name;  ///< Of its threads, and in the log.
    int listener = -1;
    std::shared_ptr<void> listener_owner;
    std::string_view request_end;  ///< What ends a request. A constant.
    /// Whether a new connection is served. Empty: all are.
    std::function<bool(int socket)> admit;
    /// May block. Thread: one for each request.
    std::function<std::string(std::string_view request)> answer;
    LogCallback log;
  };

  static Result<std::unique_ptr<RequestServer>> start(Settings settings);
  virtual ~RequestServer() = default;
};

}  // namespace farblock::service
