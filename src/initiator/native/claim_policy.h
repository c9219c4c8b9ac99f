// What a session says about the claim when it attaches or detaches, and how it takes a refusal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "initiator/recovery/flush_tracker.h"
#include "initiator/session_config.h"
#include "protocol/native/control.h"
#include "protocol/native/history.h"

namespace farblock::initiator::native {

/// Builds messages and makes decisions, and does no I/O. `has_history` says whether the target has
/// protocol::kFeatureHistory. Thread: the session's strand.
class ClaimPolicy {
 public:
  enum class Refusal : std::uint8_t {
    kFailure,      ///< The attach has failed like any other.
    kAwaitSource,  ///< The guest has migrated here: try again after retry_delay().
    kYielded,      ///< The paused guest has continued elsewhere: attach as a reader.
    kDenied,       ///< Tell the caller who asked for the claim, and attach as a reader.
  };

  ClaimPolicy(const SessionConfig& config, const FlushTracker& flush_tracker);

  [[nodiscard]] const AttachOptions& options() const { return options_; }
  void set_options(AttachOptions options);

  /// Whether note_mark() must come before the next attach.
  [[nodiscard]] bool needs_mark(bool has_history) const;
  void note_mark(const block::WriteMark& mark) { options_.read_since = mark; }
  protocol::Control attach_request(bool has_history);
  [[nodiscard]] protocol::Control detach_request(bool has_history, bool closing) const;
  void note_attached();

  /// Classifies the refusal of the last attach_request(). `awaited`: a caller waits for the claim.
  Refusal note_refusal(Errc code, bool awaited);
  /// After kAwaitSource: how long to wait, or nothing if the source has had its time.
  std::optional<Duration> retry_delay(Errc code, TimePoint now);
  [[nodiscard]] bool awaits_source() const { return refused_since_.has_value(); }

 private:
  [[nodiscard]] bool wants_claim(bool has_history) const;
  [[nodiscard]] block::WriterNote writer_note() const;
  [[nodiscard]] const std::string& name() const {
    return options_.name.empty() ? config_.disk.name : options_.name;
  }

  const SessionConfig& config_;
  const FlushTracker& flush_tracker_;
  AttachOptions options_;
  bool force_;
  bool claiming_ = false;  // The last attach asked for the claim.
  std::optional<TimePoint> refused_since_;
  std::string attached_as_;  // The name in the last attach that succeeded.
};

}  // namespace farblock::initiator::native
