// Runs a volume's blocking work on the threads of a shared pool, so that no worker blocks.
#pragma once

#include <semaphore.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "volume/per_worker.h"
#include "volume/volume.h"

namespace farblock::volume {

/// An executor borrows threads from the pool, and keeps each until it has had no work for a second.
/// The pool always has a spare thread, so no executor waits for another, and an idle executor
/// costs no thread. The threads start one another, so none inherits a worker's pinning.
class BlockingExecutor {
 public:
  class Pool;
  /// Must complete or pass on every request of its list.
  using Job = std::function<void(RequestList)>;

  /// Limits on concurrent calls of the job. With kBatched, each call gets all waiting requests.
  /// With kParallel, each call gets one.
  static constexpr std::size_t kBatched = 1;
  static constexpr std::size_t kParallel = 32;

  /// What a thread does when it runs out of work.
  enum class Idle : std::uint8_t {
    kSleeps,
    /// After a run of requests it first polls, as a worker does. For kBatched, with short jobs.
    kPolls,
  };

  /// The process's pool, which lives while anything refers to it.
  static Result<std::shared_ptr<Pool>> shared_pool();

  BlockingExecutor(std::shared_ptr<Pool> pool, std::size_t max_threads, Job job,
                   Idle idle = Idle::kSleeps);
  BlockingExecutor(const BlockingExecutor&) = delete;
  BlockingExecutor& operator=(const BlockingExecutor&) = delete;
  ~BlockingExecutor();

  /// On the thread of the request's channel. It takes a lock only to borrow a thread.
  void add(Request& request);
  /// The same, but a sleeping thread is woken only at the channel's next poll() or arm(). Woken at
  /// once, it might take the worker's core for each request of a batch.
  void add_to_batch(Request& request);
  /// On any other thread.
  void post(Request& request);
  /// Has a thread take the waiting requests, unless one is sure to.
  void wake();
  /// Waits for the running calls of the job to return. No request may be waiting. Threads
  /// do not stay with the executor from then on.
  void wait_until_idle();

 private:
  using Inbox = std::atomic<Request*>;  // A stack.

  void push(Request& request);
  void serve(bool may_keep_thread);
  // The caller of these holds `mutex_`.
  bool has_work();
  void run_job(std::unique_lock<std::mutex>& lock);
  bool await_work(std::unique_lock<std::mutex>& lock);
  bool sleep(std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Pool> pool_;
  const std::size_t max_threads_;
  const Job job_;
  const Idle idle_;
  PerWorker<Inbox> inboxes_;

  // Set while a new request needs a wake(). Whoever sets it must look into the inboxes afterwards.
  alignas(kFalseSharingBytes) std::atomic<bool> wants_wakeup_{true};
  std::atomic<unsigned> sleepers_{0};
  sem_t wakeups_{};

  // Workers do not take this.
  alignas(kFalseSharingBytes) std::mutex mutex_;
  RequestList waiting_;
  std::size_t running_ = 0;
  std::size_t taken_since_wait_ = 0;
  bool closing_ = false;

  // Guarded by the pool's mutex.
  std::size_t borrowed_threads_ = 0;
  bool runnable_ = false;
  BlockingExecutor* next_runnable_ = nullptr;
};

}  // namespace farblock::volume
