// Asks the target for the write marks that callers wait for.
#pragma once

#include <cstdint>
#include <optional>

#include "initiator/native/control_link.h"
#include "initiator/recovery/session_state.h"

namespace farblock::initiator::native {

protocol::Control mark_request();
Result<block::WriteMark> parse_mark(const protocol::Control& reply);

/// It runs beside the steps of ControlClient. A request that a connection leaves unanswered is sent
/// again on the next. Thread: the session's strand.
class MarkClient {
 public:
  MarkClient(ControlLink& link, SessionState& state) : link_(link), state_(state) {}

  /// Only while attached. If the mark is `known`, the target is not asked.
  /// Errors: those of ControlLink::send().
  Result<> send_next(const std::optional<block::WriteMark>& known);
  [[nodiscard]] bool awaits(const protocol::Control& message) const {
    return asked_ && message.sequence == sequence_;
  }
  /// Takes the message that it awaits. Errors: those of parse_mark().
  Result<> take_reply(const protocol::Control& reply);
  void note_disconnect() { asked_.reset(); }

 private:
  ControlLink& link_;
  SessionState& state_;
  std::optional<std::uint64_t> asked_;  // See SessionState::pending_mark().
  std::uint32_t sequence_ = 0;
};

}  // namespace farblock::initiator::native
