// Running a daemon's reloads one at a time, and telling the log and systemd of them.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "farblock/result.h"

namespace farblock::service {

/// What a reload did, in a few words each.
struct Changes {
  std::vector<std::string> made;
  std::vector<std::string> needing_restart;
  std::vector<std::string> advice;    ///< On what neither a reload nor a restart does.
  std::vector<std::string> failures;  ///< After the point where it could still turn back.

  /// Notes `what` as made, or with the cause as failed.
  void note(const std::string& what, const Result<>& outcome = {});
};

struct ReloadRequest {
  std::stop_token stop;  ///< The daemon is to stop, so give up waiting.
  bool force = false;    ///< Data may be destroyed.
};

/// After an error nothing has changed.
using Reload = std::function<Result<Changes>(const ReloadRequest&)>;

/// Thread: any.
class Reloader {
 public:
  static Result<std::unique_ptr<Reloader>> start(Reload reload, LogCallback sink);
  Reloader(Reload reload, LogCallback sink) : reload_(std::move(reload)), sink_(std::move(sink)) {}
  /// Cancels, and waits for its own thread.
  ~Reloader() { cancel(); }

  /// Reloads, logs the outcome, and gives it in one line.
  Result<std::string> run(bool force = false);
  /// Has its own thread call run(), without force.
  void ask();
  /// Cuts the reload under way short, and refuses later ones.
  void cancel() { stop_.request_stop(); }

 private:
  bool wait_until_asked();

  Reload reload_;
  LogCallback sink_;
  std::stop_source stop_;
  std::mutex running_;
  std::mutex asking_;
  std::condition_variable_any woken_;
  bool asked_ = false;
  std::jthread thread_;
};

}  // namespace farblock::service
