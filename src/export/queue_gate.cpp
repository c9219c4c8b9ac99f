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

bool QueueGate::end_change(const volume::Request& change, GateMarks& marks) {
  gate_.end_change(change);
  // A guard may have given its space up, and even left, since the change failed.
  const bool repeats = change.result == Errc::kNoSpace && (gate_.yields_space() || !marks.repeated);
  marks = {.met_guard = repeats, .repeated = repeats};
  return repeats;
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
