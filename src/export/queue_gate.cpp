#include "export/queue_gate.h"

namespace farblock::exports {

void QueueGate::join() {
  if (self_) return;
  self_ = std::make_shared<QueueGate*>(this);
  gate_.join(*this);
}

QueueGate::~QueueGate() {
  if (!self_) return;
  gate_.leave(*this);
  *self_ = nullptr;
}

bool QueueGate::asks_gate(const volume::Request& change) {
  wants_wake_ = true;  // Before asking, since the guard may wake the gate at once.
  return change.length_bytes == 0 || gate_.admits(change);
}

bool QueueGate::passes(volume::Request& change, GateMarks& marks) {
  marks.met_guard = true;
  if (asks_gate(change)) return true;
  held_.push(change);
  return false;
}

void QueueGate::end_change(const volume::Request& change, GateMarks& marks) {
  gate_.end_change(change);
  marks.met_guard = false;
  if (change.result != Errc::kNoSpace) marks.repeats = 0;
}

bool QueueGate::holds_for_space(volume::Request& change, GateMarks& marks) {
  // Each repeat needs a new snapshot to have taken space, so this is rarely reached.
  constexpr std::uint8_t kMaxRepeats = 8;
  const bool may_repeat = filesystem_ != FilesystemId::kNone && marks.repeats < kMaxRepeats;
  const bool is_recalled = may_repeat && recall_space();
  // A snapshot may have given its space up, and even ended, since the change failed.
  const std::uint64_t returns = SpaceLoan::returns();
  const bool was_returned = std::exchange(marks.returns_seen, returns) != returns;
  if (!is_recalled && !(may_repeat && was_returned)) {
    marks.repeats = 0;
    return false;
  }
  marks.met_guard = true;
  ++marks.repeats;
  awaiting_space_.push(change);
  if (!std::exchange(space_is_coming_, true)) {
    mailbox_->post([self = self_] {
      if (QueueGate* queue = *self) queue->on_space_returned();
    });
  }
  return true;
}

bool QueueGate::recall_space() {
  if (!self_ || !SpaceLoan::any_on(filesystem_)) return false;
  if (space_is_coming_) return true;
  auto thread = os::start_thread("fb-snap-recall",
                                 [filesystem = filesystem_, mailbox = mailbox_, self = self_] {
                                   SpaceLoan::recall_all(filesystem);
                                   mailbox->post([self] {
                                     if (QueueGate* queue = *self) queue->on_space_returned();
                                   });
                                 });
  if (!thread) return false;
  thread->detach();  // It owns all that it uses, and a worker must not wait for it.
  space_is_coming_ = true;
  return true;
}

void QueueGate::on_space_returned() {
  space_is_coming_ = false;
  for (auto waiting = std::exchange(awaiting_space_, {});
       volume::Request* change = waiting.try_pop();) {
    callbacks_.resume(*change);
  }
}

void QueueGate::tell_progress() {
  mailbox_->post([self = self_] {
    QueueGate* const queue = *self;
    if (queue != nullptr && !queue->held_.empty())
      queue->callbacks_.on_progress(queue->held_.front());
  });
}

void QueueGate::ask_for_report() {
  mailbox_->post([self = self_] {
    if (QueueGate* queue = *self)
      queue->gate_.report(*queue, queue->callbacks_.changes_in_flight());
  });
}

void QueueGate::wake() {
  if (!wants_wake_.exchange(false)) return;
  mailbox_->post([self = self_] {
    if (QueueGate* queue = *self) queue->retry_held();
  });
}

void QueueGate::retry_held() {
  for (auto waiting = std::exchange(held_, {}); volume::Request* change = waiting.try_pop();) {
    asks_gate(*change) ? callbacks_.resume(*change) : held_.push(*change);
  }
}

}  // namespace farblock::exports
