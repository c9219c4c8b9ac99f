// Runs a pool's commands on other threads, one at a time for each name, and reports their progress.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "export/snapshot/snapshot.h"
#include "target/pool/commands.h"
#include "target/volume_host.h"

namespace farblock::target {

/// Thread: any. Only wait_until_idle() blocks. Own it with a std::shared_ptr.
class PoolJobs : public std::enable_shared_from_this<PoolJobs> {
 public:
  using Run = std::function<Result<PoolReply>(const PoolCommand&, exports::CopyProgress&,
                                              const std::stop_token&)>;

  explicit PoolJobs(Run run) : run_(std::move(run)) {}

  /// A command that is running already is joined. The callbacks must not call this object.
  /// Errors: kBusy if another command has the name; kNoResources; kRefused after stop().
  void submit(PoolCommand command, PoolCommands::Callbacks callbacks);
  [[nodiscard]] std::vector<PoolStatus::Job> status() const;

  /// Cancels the commands.
  void stop();
  /// After true, and stop(), `run` is not in use and never will be.
  bool wait_until_idle(TimePoint deadline);

 private:
  struct Job {
    PoolCommand command;
    std::vector<PoolCommands::Callbacks> clients;  // The first has started it.
    exports::CopyProgress progress;
  };

  Result<> admit(PoolCommand& command, PoolCommands::Callbacks& callbacks);
  void work();
  void finish(Job& job, Result<PoolReply> reply);
  void report_progress();

  const Run run_;
  std::stop_source stop_;
  mutable std::mutex mutex_;
  std::condition_variable became_idle_;
  std::map<std::string, Job> jobs_;  // By the name that they make or delete.
  std::deque<Job*> queued_;
  std::size_t clients_ = 0;
  std::size_t threads_ = 0;
  bool is_reporting_ = false;
};

}  // namespace farblock::target
