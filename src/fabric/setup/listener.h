// The state behind a Listener.
#pragma once

#include "fabric/provider.h"
#include "fabric/setup/handshake_backlog.h"
#include "os/process/fork.h"

namespace farblock::fabric::detail {

/// Shared with the connections that it has accepted, which may be on other workers.
struct ListenerState {
  explicit ListenerState(ListenOptions given)
      : options(std::move(given)), backlog(options.max_unauthenticated) {}

  /// Stops listening. Each worker rejects its pending requests at its next tick.
  void close();

  const ListenOptions options;
  HandshakeBacklog backlog;
  std::string address;
  WorkerState* worker = nullptr;  ///< Null once it is closed.
  std::unique_ptr<ProviderListener> provider;
  /// Other workers hold this while they call `on_request`, so that no call outlives the Listener.
  std::recursive_mutex mutex;
  std::atomic<bool> closed = false;
  const os::ProcessMark process;
};

}  // namespace farblock::fabric::detail
