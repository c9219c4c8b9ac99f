// The state behind a WorkerPool: its threads, which take new connections in turn.
#pragma once

#include "fabric/library/pool_thread.h"

namespace farblock::fabric::detail {

/// How many requests of one listener may wait for an answer.
inline constexpr std::size_t kMaxWaitingRequests = 1024;

/// Thread: any.
class PoolState {
 public:
  /// `handler` may be null.
  Result<SharedEndpoint> connect(std::string_view address,
                                 const std::shared_ptr<PoolHandler>& handler,
                                 ConnectOptions options);
  /// `on_request` runs inside the poll of the worker that has the connection, until close().
  Result<Listener> listen(std::string_view address, const KeyRing& keys,
                          std::function<void(Request)> on_request);
  void close(std::optional<Listener>& listener) const;

  [[nodiscard]] const std::shared_ptr<PoolThread>& thread_of(const Worker& worker) const {
    return *std::ranges::find(threads, &worker, [](const auto& each) { return &each->worker(); });
  }

  [[nodiscard]] bool inherited() const { return threads.front()->inherited(); }

  std::vector<std::shared_ptr<PoolThread>> threads;

 private:
  const std::shared_ptr<PoolThread>& next_thread() { return threads[turn_++ % threads.size()]; }

  std::atomic<std::size_t> turn_{0};
};

}  // namespace farblock::fabric::detail
