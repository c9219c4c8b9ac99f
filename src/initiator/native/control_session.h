// The part of a session that is the same wherever its volume is: the calls that concern the claim.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "initiator/control/control_threads.h"
#include "initiator/native/control_client.h"

namespace farblock::initiator::native {

/// Creates a session's context, and guards the log callbacks in `config` with it.
Result<ControlContext> make_control_context(SessionConfig& config);

/// Passes the calls to a ControlClient, which runs in the context's strand. A derived class adds
/// the queues and the buffers. Give each session to ControlContext::own().
class ControlSession : public initiator::Session {
 public:
  /// Detaches, and waits for that.
  ~ControlSession() override;

  [[nodiscard]] DiskInfo info() const override;
  [[nodiscard]] std::string explain(Errc status) const override;
  Result<> wait_attached(Duration timeout) override { return state_.await_path(timeout); }
  [[nodiscard]] bool attached() const override { return state_.path_status().session != 0; }
  [[nodiscard]] Errc failure() const override { return state_.path_status().ended; }
  void abandon(Error why) override { state_.end(std::move(why)); }
  [[nodiscard]] SessionStatus status() const override { return state_.status(); }
  [[nodiscard]] std::uint64_t wait_notices() const override { return state_.wait_notices(); }
  void redirect(std::vector<DiskAddress> addresses, std::optional<Key> key) override;
  Result<block::WriteMark> write_mark() override;
  Result<block::ExtentMap> extents(block::Extent range) override;
  void begin_claim(ResumeState* resume, AttachOptions options) override;
  void begin_reading(AttachOptions options) override;
  Result<> await_claim(Duration timeout) override;
  Result<> release(AttachOptions options) override;

 protected:
  /// Starts to attach.
  ControlSession(SessionConfig config, ControlContext context, std::unique_ptr<ControlLink> link);

  /// Sends a flush on a queue of its own, and waits for it.
  virtual Result<> flush() = 0;

  const SessionConfig config_;
  FlushTracker flush_tracker_;
  SessionState state_;

 private:
  [[nodiscard]] Duration io_timeout() const;
  ClaimRequestId reattach(AttachOptions options, const std::function<void()>& prepare);

  const ControlContext context_;
  Strand& strand_ = *context_.strand();
  std::atomic<ClaimRequestId> claim_{};
  // Only the strand uses these.
  const std::unique_ptr<ControlLink> link_;
  ControlClient control_;
  bool closing_ = false;
};

}  // namespace farblock::initiator::native
