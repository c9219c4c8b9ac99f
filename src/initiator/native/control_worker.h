// The fabric worker that carries the control connections of many disks.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/control/control_threads.h"
#include "initiator/session_config.h"

namespace farblock::initiator::native {

/// The control loop polls it. It has a domain of its own, in which no memory is ever registered, so
/// sharing it gives no target a way to another disk's buffers. Thread: any but the control loop.
class ControlWorker final : private os::Poller {
 public:
  using LogLine = std::pair<LogLevel, std::string>;
  using LineCounts = std::map<LogLine, std::size_t>;

  /// Returns a worker for a disk whose own domain was opened for `address`. If there is none it
  /// makes one, which may block.
  static Result<std::shared_ptr<ControlWorker>> acquire(std::shared_ptr<ControlThreads> threads,
                                                        const SessionConfig& config,
                                                        const std::string& address);
  ControlWorker(std::shared_ptr<ControlThreads> threads, std::unique_ptr<fabric::Worker> worker,
                std::shared_ptr<LineCounts> logged);
  ~ControlWorker() override;

  /// Only the control loop may call anything but its post().
  [[nodiscard]] fabric::Worker& worker() const { return *worker_; }

  // The control loop may call these too.
  /// Keeps the handler of endpoints until release(), or else until the worker has been destroyed.
  void keep(std::shared_ptr<void> handler);
  void release(const void* handler);
  /// A connection has failed.
  void note_failure();

  /// For the control loop, when a connect has ended: takes one of each line that the domain has
  /// logged. A line names no connection, but its disks have the same targets and options.
  std::vector<LogLine> take_log();

 private:
  bool poll() override { return worker_->poll(); }
  bool arm() override { return worker_->arm(); }

  const std::shared_ptr<ControlThreads> threads_;
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<void>> kept_;
  const std::shared_ptr<LineCounts> logged_;
  std::atomic<bool> takes_new_disks_{true};
  const std::unique_ptr<fabric::Worker> worker_;  // Destroyed first.
};

}  // namespace farblock::initiator::native
