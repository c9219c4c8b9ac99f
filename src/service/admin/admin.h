// A daemon's admin socket, through which `farblock status` and `farblock reload` reach it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "farblock/result.h"
#include "service/request_server.h"
#include "service/status.h"

namespace farblock::service {

struct AdminSettings {
  std::string kind;         ///< "target" or "bridge".
  std::string config_file;  ///< Absolute. Empty if there is none; `reload` is then never called.
  StatusSource status;
  /// Reads the file again, and says in one line what changed. It may block, and it logs its own
  /// result. Thread: the admin socket's own, one call at a time, maybe beside a call of `status`.
  std::function<Result<std::string>()> reload;
  /// The same, for `farblock reload --force`.
  std::function<Result<std::string>()> forced_reload;
  LogCallback log;
};

/// Listens in the runtime folder until the result is destroyed, which waits for a callback under
/// way: destroy it before what the callbacks use. If it cannot listen, it logs a warning and gives
/// null, and the daemon goes on without. Call it before the `ready` line.
std::unique_ptr<RequestServer> start_admin(const AdminSettings& settings);

}  // namespace farblock::service
