#include "initiator/native/status_reporter.h"

#include "os/error.h"

namespace farblock::initiator::native {

void StatusReporter::note_attach(LastKnownPath path, bool holds_claim,
                                 const std::optional<block::WriteMark>& reading_since,
                                 const std::optional<Error>& skipped) {
  if (has_attached_ && !status_.connected) {
    ++status_.reconnects;
    log(config_.disk.log, LogLevel::kInfo, "attached to {} {}", path.address,
        path.address == last_path().address ? "again" : "instead");
  } else if (skipped) {
    log(config_.disk.log, LogLevel::kWarning, "{}; using {}", skipped->message, path.address);
  }
  has_attached_ = true;
  status_ = {.connected = true,
             .holds_claim = holds_claim,
             .last_path = std::move(path),
             .reconnects = status_.reconnects,
             .reading_since = reading_since};
  state_.set_status(status_);
}

void StatusReporter::note_failure(std::string problem) {
  status_.connected = status_.holds_claim = false;
  status_.problem = std::move(problem);
  state_.set_status(status_);
}

void StatusReporter::forget_reading_since() {
  status_.reading_since.reset();
  state_.set_status(status_);
}

void StatusReporter::log_retry(const Error& cause, LogLevel level) const {
  if (has_attached_ || config_.session.logged_problem.find(cause.message) == std::string::npos) {
    log(config_.disk.log, level, "{}; trying again", cause.message);
  }
}

}  // namespace farblock::initiator::native
