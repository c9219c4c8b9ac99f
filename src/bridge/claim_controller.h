// Takes and releases the writer's claim for one client.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "bridge/forwarder_group.h"

namespace farblock::bridge {

/// Asking for the claim attaches the session anew, so the forwarders are paused and drained first.
/// Without the claim, reads are served and writes fail. Thread: the disk's.
class ClaimController {
 public:
  using Access = initiator::AttachOptions::Access;

  struct Request {
    initiator::ResumeState* resume = nullptr;  ///< Must stay valid until release().
    initiator::AttachOptions options;
  };
  struct Hooks {
    std::function<Request(Access)> make_request;
    std::function<void(bool granted)> on_answer;
  };

  ClaimController(DiskAttachment& attachment, ForwarderGroup& forwarders, Hooks hooks)
      : attachment_(attachment), forwarders_(forwarders), hooks_(std::move(hooks)) {}

  [[nodiscard]] bool held() const { return forwarders_.policy().claimed; }
  [[nodiscard]] bool pending() const { return step_ != Step::kIdle; }
  /// Whether the last release() failed to flush. A claim must then precede any flush.
  [[nodiscard]] bool owes_flush() const { return owes_flush_; }
  /// The longest wait before the next advance(), unless the attachment's event_fd() comes first.
  [[nodiscard]] Duration next_timeout() const;

  /// Asks now; no request may be in flight. Unless the guest has migrated, it waits briefly for the
  /// target's first answer.
  void begin(Access access);
  /// Asks again if a migrated or standing-by guest was described with another `started_at`.
  void revise(std::uint64_t started_at, bool migrated);
  /// Takes the next step, and asks for the claim if a write is waiting for it.
  void advance();
  /// Flushes, and gives the claim up or pauses it, if it was asked for. The group must be empty.
  Result<> release(initiator::AttachOptions options);

 private:
  enum class Step : std::uint8_t { kIdle, kDraining, kAsking };

  void drain(Access access);
  std::optional<Result<>> poll_answer();

  DiskAttachment& attachment_;
  ForwarderGroup& forwarders_;
  Hooks hooks_;
  Step step_ = Step::kIdle;
  Access access_ = Access::kRead;
  Request request_;
  std::uint64_t requests_ = 0;  // Calls of begin() since the last release().
  TimePoint begun_at_;
  TimePoint asked_at_;
  std::optional<TimePoint> retry_at_;
  bool owes_flush_ = false;
  std::string logged_refusal_;
};

}  // namespace farblock::bridge
