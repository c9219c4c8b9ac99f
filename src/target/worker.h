// One of a target's worker threads: its loop, its channel to the volumes and its staging memory.
#pragma once

#include <future>
#include <memory>
#include <mutex>

#include "export/io_context.h"
#include "target/native/server.h"
#include "target/nvmf/server.h"

namespace farblock::target {

/// Thread: its own, unless a call says otherwise.
class Worker final : private os::Poller {
 public:
  struct Setup {
    std::size_t index;
    os::LoopOptions thread;
    std::size_t staging_bytes;
    std::vector<fabric::Domain> domains;
    // These two must outlive the worker.
    const Settings& settings;
    ConnectionLimiter& limiter;
    PostEvent post_event;
    nvmf::Transports nvme_transports;
    exports::StallTimer* stall_timer = nullptr;  ///< It must outlive the worker too.
  };

  /// Any thread.
  static Result<std::unique_ptr<Worker>> start(const Setup& setup);
  /// Creates a worker with no thread, which the caller drives with turn(). `loop` must outlive it.
  static Result<std::unique_ptr<Worker>> create(const Setup& setup, os::Loop& loop);
  /// Runs the loop's tasks and polls everything once. Returns whether there was any work.
  bool turn();
  ~Worker() override { stop(); }
  /// Any other thread. Closes the queues, waits for the volumes' I/O and ends the thread.
  void stop();

  /// Any thread.
  [[nodiscard]] os::LoopThread& thread() const { return *thread_; }
  native::Server& server() { return server_; }
  nvmf::Server& nvme_server() { return nvme_server_; }
  /// Any thread.
  [[nodiscard]] unsigned queue_count() const {
    return server_.queue_count() + nvme_server_.queue_count();
  }
  /// Any other thread. Once the future is ready, status() is no older than this call.
  std::future<void> refresh_status();
  [[nodiscard]] WorkerStatus status() const;

  void log_totals(LogLevel level = LogLevel::kDebug);
  exports::BuddyAllocator& staging() { return staging_.allocator; }

 private:
  Worker(const Setup& setup, os::Loop& loop, exports::StagingPool staging,
         std::unique_ptr<volume::IoChannel> channel);
  Result<> start_polling(const nvmf::Transports& nvme_transports);

  bool poll() override;
  bool arm() override { return channel_->arm(); }
  [[nodiscard]] bool awaits_answer() const override { return channel_->in_flight() != 0; }

  mutable std::mutex status_mutex_;
  WorkerStatus status_;  // As of the last refresh_status().
  // Each of these may point into those above it.
  exports::StagingPool staging_;
  exports::StagingReserves reserves_;
  exports::LimitTimer limit_timer_;
  exports::IoContext context_;
  native::Server server_;
  nvmf::Server nvme_server_;
  std::unique_ptr<volume::IoChannel> channel_;
  std::unique_ptr<os::LoopThread> thread_;
};

}  // namespace farblock::target
