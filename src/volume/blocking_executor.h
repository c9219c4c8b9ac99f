// Runs a volume's blocking work on the threads of a shared pool, so that no worker blocks.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "volume/volume.h"

namespace farblock::volume {

/// The pool always keeps a spare thread, so no executor waits for another, and an idle executor
/// costs no thread. The threads start one another, so none inherits a worker's pinning.
/// Thread: any.
class BlockingExecutor {
 public:
  class Pool;
  /// Must complete or pass on every request of its list.
  using Job = std::function<void(RequestList)>;

  /// Limits on concurrent calls of the job. With kBatched, each call gets all waiting requests.
  /// With kParallel, each call gets one.
  static constexpr std::size_t kBatched = 1;
  static constexpr std::size_t kParallel = 32;

  /// The process's pool, which lives while anything refers to it.
  static Result<std::shared_ptr<Pool>> shared_pool();

  BlockingExecutor(std::shared_ptr<Pool> pool, std::size_t max_threads, Job job)
      : pool_(std::move(pool)), max_threads_(max_threads), job_(std::move(job)) {}
  BlockingExecutor(const BlockingExecutor&) = delete;
  BlockingExecutor& operator=(const BlockingExecutor&) = delete;
  ~BlockingExecutor() { wait_until_idle(); }

  void add(Request& request);
  /// Waits for the running calls of the job to return. No request may be waiting.
  void wait_until_idle();

 private:
  const std::shared_ptr<Pool> pool_;
  const std::size_t max_threads_;
  const Job job_;

  // Guarded by the pool's mutex.
  RequestList waiting_;
  std::size_t running_ = 0;
  bool runnable_ = false;
  BlockingExecutor* next_runnable_ = nullptr;
};

}  // namespace farblock::volume
