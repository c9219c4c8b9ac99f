// What loading UCX does to the whole process: its signal handlers, and its log.
#pragma once

#include <ucs/type/status.h>

#include <cstdio>
#include <functional>
#include <string>

#include "farblock/result.h"

namespace farblock::fabric::ucx {

/// Removes UCX's signal handlers, and takes its log off standard output, except where the user's
/// variables ask for them. Call it once, when the plug-in is loaded.
void configure_runtime();

/// UCX has one log for the process. Its lines go to the newest of these that has a callback.
class LogRoute {
 public:
  explicit LogRoute(LogCallback callback);
  LogRoute(const LogRoute&) = delete;
  ~LogRoute();

 private:
  LogCallback callback_;
};

std::string capture_report(const std::function<void(FILE*)>& print);

Error error_of(ucs_status_t status);

/// Whether fork() leaves the parent its pinned pages without ibv_fork_init(): since Linux 5.12.
bool fork_copies_pinned_pages();

/// A status says little; the cause is in the log. While this object exists, it keeps the first
/// error that UCX logs on this thread, and the log gets no errors.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  ~LogCapture();

  /// Like error_of(), but with the captured text if there is any, and a remedy if one is known.
  [[nodiscard]] Error explain(ucs_status_t status) const;

  std::string text;
  int system_error = 0;  ///< The errno value when UCX logged `text`.
};

}  // namespace farblock::fabric::ucx
