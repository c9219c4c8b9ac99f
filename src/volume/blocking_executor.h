// A volume's share of the process's threads, for the work that would block a worker.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "farblock/result.h"
#include "volume/volume.h"

namespace farblock::volume {

/// All crews draw on one pool, which always has a thread to spare, so none waits for another, and
/// an idle one costs no thread. The threads start one another, so none inherits a worker's pinning.
/// Thread: any.
class Crew {
 public:
  /// Must end or pass on every request of its list.
  using Job = std::function<void(RequestList)>;

  /// One request for each call of `job`, on more threads as they are needed.
  static Result<std::unique_ptr<Crew>> in_parallel(Job job);
  /// One call of `job` at a time, with all the requests that have gathered.
  static Result<std::unique_ptr<Crew>> in_batches(Job job);
  /// No request may be left. Waits for the calls of `job` to return.
  ~Crew();

  void add(Request& request);

 private:
  class Pool;

  Crew(std::shared_ptr<Pool> pool, std::size_t most_threads, Job job)
      : pool_(std::move(pool)), most_threads_(most_threads), job_(std::move(job)) {}
  static Result<std::unique_ptr<Crew>> start(std::size_t most_threads, Job job);

  const std::shared_ptr<Pool> pool_;
  const std::size_t most_threads_;
  const Job job_;

  // Guarded by the pool's mutex.
  RequestList waiting_;
  std::size_t running_ = 0;
  bool in_line_ = false;
  Crew* next_in_line_ = nullptr;
};

}  // namespace farblock::volume
