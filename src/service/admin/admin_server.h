// A daemon's admin socket, through which `farblock status`, `reload` and `resize` reach it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "farblock/result.h"
#include "service/admin/disk_requests.h"
#include "service/request_server.h"
#include "service/status.h"

namespace farblock::service {

struct AdminSettings {
  std::string kind;         ///< "target" or "bridge".
  std::string config_file;  ///< An absolute path. It may be empty.
  std::string pool;         ///< Its name. With no pool and no file, `reload` is never called.
  StatusSource status;
  /// Reloads, logs the outcome, and returns it in one line. It may block.
  /// Thread: any, and several calls of it and of `status` may run at once.
  std::function<Result<std::string>(bool force)> reload;
  ResizeDisk resize;     ///< Empty for a target.
  std::stop_token stop;  ///< For `resize`.
  LogCallback log;
};

/// Listens in the runtime folder until the server is destroyed. That waits for running callbacks,
/// so destroy the server before anything that they use. If listening fails, this logs a warning and
/// returns null, and the daemon runs without an admin socket.
std::unique_ptr<RequestServer> start_admin(const AdminSettings& settings);

}  // namespace farblock::service
