// A session's control connection: attaches, notices a loss, backs off and attaches again.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/recovery/flush_tracker.h"
#include "initiator/recovery/path_selector.h"
#include "initiator/recovery/session_state.h"
#include "initiator/session_config.h"

namespace farblock::initiator {

/// It reads no clock and makes no system call: time comes in through advance(), and all I/O is the
/// fabric worker's. Thread: that worker's. The worker must be destroyed first.
class Attachment final : private fabric::Handler {
 public:
  Attachment(const SessionConfig& config, fabric::Worker& worker, SessionState& state,
             FlushTracker& flush_tracker);

  /// Call it after each poll of the worker, and no later than the time that it returns.
  TimePoint advance(TimePoint now);

  /// Leaves the present session and attaches anew. The state settles `intent` when that is done.
  void reattach(ClaimRequestId intent, AttachOptions wish);
  /// See Session::redirect.
  void redirect(const std::vector<DiskAddress>& addresses, const std::optional<Key>& key);
  /// Leaves the present session for good.
  void close();
  [[nodiscard]] bool closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase : std::uint8_t { kPausing, kConnecting, kAsking, kAttached, kClosed };

  void on_connected(fabric::Endpoint& endpoint) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;

  void enter(Phase phase, Duration limit);
  void connect();
  /// False if the attempt has failed.
  bool send(protocol::Control request);
  void ask(protocol::Control request);
  void query();
  static protocol::Control mark_request();
  void serve_marks();
  void leave();
  void on_reply(const protocol::Control& reply);
  void on_facts(const protocol::Control& reply);
  void on_attached(const protocol::Control& reply);
  void on_mark(const protocol::Control& reply);
  void on_grown(const protocol::Control& notice);
  void on_refused(const Error& error);
  void on_deadline();
  [[nodiscard]] const char* difference() const;
  /// `lasting`: this target would always answer so.
  void give_up_attempt(const Error& error, bool lasting = false);
  void pause_after(Errc code);
  void end(Error error);
  void disconnect();
  void tell_of_change() const;
  [[nodiscard]] bool impatient() const {
    return !has_attached_ && !config_.session.wait_for_target;
  }

  // In attachment_claim.cpp.
  [[nodiscard]] bool wants_claim() const;
  [[nodiscard]] protocol::WriterNote note() const;
  [[nodiscard]] const std::string& name() const {
    return wish_.name.empty() ? config_.disk.name : wish_.name;
  }
  void attach();
  void detach();
  /// False if it is a failure like any other.
  bool on_claim_refused(const Error& error);
  void await_source(const Error& refusal);

  /// A mark for the state's callers, which is asked for beside the other steps.
  struct OpenMark {
    std::uint32_t sequence;
    std::uint64_t wanted;
  };

  const SessionConfig& config_;
  fabric::Worker& worker_;
  SessionState& state_;
  FlushTracker& flush_tracker_;

  Phase phase_ = Phase::kPausing;
  std::optional<Duration> limit_ = Duration::zero();  // Of this phase, until advance() dates it.
  TimePoint now_;
  TimePoint deadline_;
  TimePoint next_tick_;
  fabric::Endpoint* endpoint_ = nullptr;
  protocol::Step asked_{};
  std::uint32_t asked_sequence_ = 0;
  std::uint32_t sequence_ = 0;
  std::optional<OpenMark> open_mark_;
  bool has_history_ = false;  // The target has protocol::kFeatureHistory.
  std::map<std::uint64_t, std::vector<std::byte>> sending_;  // Payloads, by sequence.
  protocol::VolumeDescriptor facts_{};

  PathSelector paths_;
  std::optional<Key> key_;
  // What the present connection was made with, which a redirect does not change.
  DiskAddress address_;
  std::optional<Key> key_in_use_;
  bool redirected_ = false;
  std::size_t failures_ = 0;  // Attempts in a row.
  Duration pause_{};
  SessionStatus status_;
  LastKnownPath expected_;  // Of this session, or else of the one before it.
  std::optional<ClaimRequestId> intent_;
  AttachOptions wish_;
  bool claiming_ = false;                   // In the last attach that was sent.
  std::optional<TimePoint> refused_since_;  // Of a guest that has migrated.
  std::string attached_as_;                 // The name of the last attach that succeeded.
  std::string volume_;                      // The name in the last query.
  bool force_;
  bool has_attached_ = false;
  bool closing_ = false;
};

}  // namespace farblock::initiator
