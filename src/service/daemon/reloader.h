// Runs a daemon's reloads one at a time, and reports them to the log and to systemd.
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

/// What a reload did, in a few words for each item.
struct Changes {
  std::vector<std::string> made;
  std::vector<std::string> needing_restart;
  std::vector<std::string> advice;    ///< About changes that not even a restart makes.
  std::vector<std::string> failures;  ///< Errors that came too late to undo the reload.

  /// Adds `what` to `made`, or the error of `outcome` to `failures`.
  void note(const std::string& what, const Result<>& outcome = {}) {
    outcome ? made.push_back(what) : failures.push_back(outcome.error().message);
  }
};

struct ReloadRequest {
  std::stop_token stop;  ///< Set when the daemon stops. The reload must then stop waiting.
  bool force = false;    ///< The reload may destroy data.
};

/// Reloads a daemon's settings. If it returns an error, nothing has changed.
using Reload = std::function<Result<Changes>(const ReloadRequest&)>;

/// Thread: any.
class Reloader {
 public:
  static Result<std::unique_ptr<Reloader>> start(Reload reload, LogCallback sink);
  Reloader(Reload reload, LogCallback sink) : reload_(std::move(reload)), sink_(std::move(sink)) {}
  ~Reloader() { cancel(); }

  /// Reloads, logs the outcome, and returns it in one line. Blocks.
  Result<std::string> run(bool force = false);
  /// Makes the reloader's thread call run() without force, and returns at once.
  void request();
  /// Interrupts the running reload, and refuses later ones.
  void cancel() { stop_.request_stop(); }
  /// Is set by cancel().
  [[nodiscard]] std::stop_token stop_token() const { return stop_.get_token(); }

 private:
  bool wait_for_request();

  Reload reload_;
  LogCallback sink_;
  std::stop_source stop_;
  std::mutex run_mutex_;
  std::mutex request_mutex_;
  std::condition_variable_any request_made_;
  bool requested_ = false;
  std::jthread thread_;
};

}  // namespace farblock::service
