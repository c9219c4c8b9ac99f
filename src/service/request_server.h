// Serves one short request on each connection, for the admin socket and the metrics port.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock::service {

/// Serves on threads of its own until it is destroyed, which waits for running `answer` calls. A
/// slow or silent client holds no thread, and is disconnected when a new client needs its slot.
class RequestServer {
 public:
  struct Settings {
    std::string name;  ///< Names the threads, and the server in the log.
    int listener = -1;
    std::shared_ptr<void> listener_owner;  ///< Keeps `listener` open.
    std::string_view request_end;          ///< The bytes that end a request. They are borrowed.
    /// Decides whether a new connection is served. If it is empty, all are.
    std::function<bool(int socket)> admit;
    /// Makes the answer, and may block. Thread: a new one for each request.
    std::function<std::string(std::string_view request)> answer;
    LogCallback log;
  };

  static Result<std::unique_ptr<RequestServer>> start(Settings settings);
  virtual ~RequestServer() = default;
};

}  // namespace farblock::service
