// Sends the callers' questions for extents to the target, one at a time.
#pragma once

#include <cstdint>
#include <memory>

#include "initiator/native/control_link.h"
#include "initiator/recovery/session_state.h"

namespace farblock::initiator::native {

/// It runs beside the steps of ControlClient. A question that a connection leaves unanswered is
/// sent again on the next. Thread: the session's strand.
class ExtentClient {
 public:
  ExtentClient(ControlLink& link, SessionState& state) : link_(link), state_(state) {}

  /// Only while attached. Errors: those of ControlLink::send().
  Result<> send_next(std::uint64_t target_features);
  /// Returns false if the message is not the reply that it awaits.
  bool take_reply(const protocol::Control& message);
  void note_disconnect() { asked_.reset(); }

 private:
  ControlLink& link_;
  SessionState& state_;
  std::shared_ptr<ExtentQuery> asked_;
  std::uint32_t sequence_ = 0;
};

}  // namespace farblock::initiator::native
