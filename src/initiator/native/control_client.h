// A session's control state machine: it attaches, notices a loss, backs off and attaches again.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "initiator/native/claim_policy.h"
#include "initiator/native/control_link.h"
#include "initiator/native/extent_client.h"
#include "initiator/native/mark_client.h"
#include "initiator/native/moment_guard.h"
#include "initiator/native/status_reporter.h"
#include "initiator/recovery/path_selector.h"
#include "initiator/recovery/session_state.h"

namespace farblock::initiator::native {

/// Publishes each attach in the SessionState. Reads no clock and makes no system call, so it can be
/// simulated. Thread: the session's strand. The link must report nothing once this is destroyed.
class ControlClient final : private ControlLink::Events {
 public:
  ControlClient(const SessionConfig& config, ControlLink& link, SessionState& state,
                FlushTracker& flush_tracker);

  /// Call it after the link's events, and no later than the time that it returns.
  TimePoint advance(TimePoint now);

  /// Detaches, and attaches with `options`. SessionState::await_claim() gives the outcome.
  ClaimRequestId reattach(AttachOptions options);
  /// See Session::redirect.
  void redirect(const std::vector<DiskAddress>& addresses, const std::optional<Key>& key);
  /// Detaches for good. Keep polling until closed().
  void close();
  [[nodiscard]] bool closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase : std::uint8_t { kBackingOff, kConnecting, kAwaitingReply, kAttached, kClosed };

  void on_connected(std::uint64_t target_features) override;
  void on_message(const protocol::Control& message) override;
  void on_failure(const Error& error) override { fail_attempt(error); }
  void on_deadline();
  void on_volume(const protocol::Control& reply);
  void on_attached(const protocol::Control& reply);
  /// Returns false if the session cannot use the snapshot that the attach has given, or not yet.
  bool accept_snapshot(const protocol::Control& reply);
  void on_snapshot_mark(const block::WriteMark& mark);
  /// Ends the session.
  void lose_snapshot(const Error& cause);
  void on_mark(const protocol::Control& reply);
  void on_grown(const protocol::Control& notice);
  void on_refused(const Error& error);
  /// Returns false if the refusal is an ordinary failure.
  bool on_attach_refused(const Error& error);

  void enter(Phase phase, Duration timeout);
  [[nodiscard]] bool awaits(protocol::Step step) const {
    return phase_ == Phase::kAwaitingReply && step_ == step;
  }
  void connect();
  void begin_step(protocol::Control request);
  void query();
  void attach();
  void drain();
  /// Sends what callers have asked for beside the steps.
  Result<> send_questions();
  /// `permanent`: this target would always answer so.
  void fail_attempt(const Error& error, bool permanent = false);
  void end(Error error);
  void disconnect();
  /// Whether the session ends once every path has failed.
  [[nodiscard]] bool fails_fast() const {
    return !status_.has_attached() && !config_.session.wait_for_target;
  }

  const SessionConfig& config_;
  ControlLink& link_;
  SessionState& state_;
  FlushTracker& flush_tracker_;
  ClaimPolicy claim_;
  PathSelector paths_;
  MarkClient marks_{link_, state_};
  ExtentClient extents_{link_, state_};
  MomentGuard moment_;  // Only with DiskOptions::snapshot.
  std::optional<Key> key_;

  Phase phase_ = Phase::kBackingOff;
  std::optional<Duration> timeout_ = Duration::zero();  // advance() turns it into deadline_.
  TimePoint now_;
  TimePoint deadline_;
  TimePoint next_tick_;
  protocol::Step step_{};
  std::uint32_t step_sequence_ = 0;

  // Of the present connection, which a redirect does not change.
  DiskAddress address_;
  std::optional<Key> key_in_use_;
  bool redirected_ = false;
  std::uint64_t target_features_ = 0;
  bool has_history_ = false;                      // The target has protocol::kFeatureHistory.
  std::optional<protocol::Control> unconfirmed_;  // An attach's reply that awaits a mark.
  std::string volume_name_;
  protocol::VolumeDescriptor volume_{};

  StatusReporter status_{config_, state_};
  std::uint64_t claim_requests_ = 0;
  bool claim_awaited_ = false;  // The last of them has no answer yet.
  bool closing_ = false;
};

}  // namespace farblock::initiator::native
