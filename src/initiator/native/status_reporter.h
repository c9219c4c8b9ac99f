// Tells a session's owner how it fares: by its status, its log and its on_change callback.
#pragma once

#include <optional>
#include <string>

#include "initiator/recovery/session_state.h"
#include "initiator/session_config.h"

namespace farblock::initiator::native {

/// Thread: the session's strand.
class StatusReporter {
 public:
  StatusReporter(const SessionConfig& config, SessionState& state)
      : config_(config), state_(state) {}

  [[nodiscard]] bool has_attached() const { return has_attached_; }
  /// Of this session, or else of the one before it.
  [[nodiscard]] const LastKnownPath& last_path() const {
    return has_attached_ ? status_.last_path : config_.session.last_path;
  }

  /// `skipped` has the failures of the other paths, if they have not been logged.
  void note_attach(LastKnownPath path, bool holds_claim,
                   const std::optional<block::WriteMark>& reading_since,
                   const std::optional<Error>& skipped);
  void note_failure(std::string problem);
  void forget_reading_since();
  /// Logs that the session will try again, unless an earlier session has logged this cause.
  void log_retry(const Error& cause, LogLevel level) const;
  void notify_change() const {
    if (config_.session.on_change) config_.session.on_change();
  }

 private:
  const SessionConfig& config_;
  SessionState& state_;
  SessionStatus status_;
  bool has_attached_ = false;
};

}  // namespace farblock::initiator::native
