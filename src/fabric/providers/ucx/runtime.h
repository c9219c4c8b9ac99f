// What loading UCX does to the whole process: its signal handlers, and its log.
#pragma once

#include <ucs/type/status.h>

#include <cstdio>
#include <functional>
#include <string>

#include "farblock/result.h"

namespace farblock::fabric::ucx {

/// Takes UCX's signal handlers out again, and its log off standard output, except where the user's
/// variables ask for them. Once, when the plug-in is loaded.
void tame_runtime();

/// UCX has one log for the process. Its lines go to the newest of these that has a callback.
class LogRoute {
 public:
  explicit LogRoute(LogCallback callback);
  LogRoute(const LogRoute&) = delete;
  ~LogRoute();

 private:
  LogCallback callback_;
};

/// What `print` writes to its stream.
std::string capture_report(const std::function<void(FILE*)>& print);

/// The code and UCX's words for a status.
Error error_of(ucs_status_t status);

/// Whether fork() leaves the parent its pinned pages without ibv_fork_init(): since Linux 5.12.
bool fork_copies_pinned_pages();

/// A status says little; the cause is in the log. While this lives, it keeps the first complaint
/// that UCX logs on this thread, and the log gets none.
class Complaint {
 public:
  Complaint();
  Complaint(const Complaint&) = delete;
  ~Complaint();

  /// As error_of(), in the complaint's words if there was one, and with a remedy if one is known.
  [[nodiscard]] Error explain(ucs_status_t status) const;

  std::string text;
  int system_error = 0;  ///< errno, at that moment.
};

}  // namespace farblock::fabric::ucx
