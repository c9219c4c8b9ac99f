// Reaching a connection from another thread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "farblock/fabric.h"
#include "os/thread/thread.h"

namespace farblock::fabric::detail {

class Connection;

/// A weak reference to a connection. Thread: any.
struct ConnectionRef {
  /// Runs `task` on the connection's worker, unless either has been destroyed by then.
  void post(std::function<void(Connection&)> task) const;
  bool operator==(const ConnectionRef&) const = default;

  std::shared_ptr<os::Mailbox> mailbox;
  WorkerState* worker = nullptr;
  std::uint64_t id = 0;
};

}  // namespace farblock::fabric::detail
