// A volume's own threads, for the work that would block a worker.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "farblock/result.h"
#include "volume/request_list.h"

namespace farblock::volume {

/// Thread: any. Its threads start one another, so none inherits a worker's pinning.
class Crew {
 public:
  /// Must end or pass on every request of its list.
  using Job = std::function<void(RequestList)>;

  /// One request for each call of `job`, on more threads as they are needed.
  static Result<std::unique_ptr<Crew>> in_parallel(Job job);
  /// One call of `job` at a time, with all the requests that have gathered.
  static Result<std::unique_ptr<Crew>> in_batches(Job job);
  /// No request may be left.
  ~Crew();

  void add(Request& request);

 private:
  Crew(std::size_t most_threads, Job job) : most_threads_(most_threads), job_(std::move(job)) {}
  static Result<std::unique_ptr<Crew>> start(std::size_t most_threads, Job job);
  Result<> add_thread();
  void serve();

  const std::size_t most_threads_;
  const Job job_;

  std::mutex mutex_;
  std::condition_variable changed_;
  RequestList waiting_;
  std::size_t hired_ = 1;  // Threads that run or are being started.
  std::size_t busy_ = 0;
  bool closing_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace farblock::volume
