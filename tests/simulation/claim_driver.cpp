// The phases of a client's claim.
#include "simulation/claim_driver.h"

#include "simulation/server.h"

namespace farblock::simulation {

using Access = initiator::AttachOptions::Access;

void ClaimDriver::pause() {
  if (role_ != Role::kBridge) return;
  guest_.paused = true;
  process_.stir();
}

void ClaimDriver::resume() {
  guest_.paused = guest_.has_left;
  asks_again_ = true;
  process_.stir();
}

void ClaimDriver::stop() {
  if (role_ != Role::kBridge) return;
  stopping_ = true;
  if (!guest_.has_left) guest_.application.may_lose_claim = true;
  process_.stir();
}

void ClaimDriver::reattach(ClientStack& stack, Access access) {
  request_ = stack.control.reattach(guest_.attach_options(access));
  asked_at_ = world_.now();
  process_.stir();
}

void ClaimDriver::begin_claim(ClientStack& stack) {
  world_.trace("{} claims", guest_.application.name);
  asks_again_ = writes_ = false;
  if (phase_ != Phase::kWorking) guest_.start_ring();
  if (!guest_.has_read) guest_.history.note_no_reads();
  stack.flush_tracker.mirror_to(&guest_.resume);
  phase_ = Phase::kClaiming;
  reattach(stack, Access::kWrite);
}

void ClaimDriver::follow_claim(ClientStack& stack) {
  const Result<> claimed = stack.state.await_claim(request_, {});
  if (stack.state.path().session == 0 || (!claimed && claimed.error().code == Errc::kTimedOut)) {
    return;
  }
  if (claimed) guest_.history.note_claim();
  guest_.history.note_reading(stack.state.status().reading_since);
  begin_work(stack, claimed.has_value());
}

void ClaimDriver::begin_work(ClientStack& stack, bool writes) {
  writes_ = writes;
  phase_ = Phase::kWorking;
  if (!writes) return;
  model_.attached(guest_.application, stack.state.path().session);
  model_.claimed(guest_.application);
}

// The bridge's own flush, of which the guest hears nothing.
void ClaimDriver::begin_pause(ClientStack& stack) {
  world_.trace("{}'s ring stops", guest_.application.name);
  guest_.stop_ring();
  // Nothing tells it from a clone that is booting.
  if (!guest_.has_used_ring() && model_.is_orderly) guest_.application.may_lose_claim = true;
  writes_ = false;
  if (!stack.flush_tracker.needs_flush()) return finish_pause(stack, Errc::kOk);
  phase_ = Phase::kFlushing;
  const Errc started = stack.queues.front()->start({.op = block::Op::kFlush, .tag = kLastFlush});
  if (started != Errc::kOk) world_.violate("an idle queue took no flush");
  process_.stir();
}

void ClaimDriver::finish_pause(ClientStack& stack, Errc flushed) {
  if (flushed != Errc::kOk && !stack.flush_tracker.needs_flush()) stack.flush_tracker.note_loss();
  awaits_target_ = stack.state.path().session != 0;
  stopping_ ? stack.flush_tracker.note_release() : stack.flush_tracker.mirror_to(nullptr);
  phase_ = Phase::kPausing;
  reattach(stack, stopping_ ? Access::kRead : Access::kPause);
}

void ClaimDriver::advance(ClientStack& stack, bool idle) {
  const bool stops_ring = guest_.paused || stopping_;
  switch (phase_) {
    case Phase::kOpening:
      if (role_ != Role::kBridge) return begin_work(stack, role_ == Role::kWriter);
      phase_ = Phase::kPaused;
      return process_.stir();
    case Phase::kClaiming: return follow_claim(stack);
    case Phase::kWorking:
      if (!idle || role_ != Role::kBridge) return;
      if (stops_ring) return begin_pause(stack);
      if (asks_again_ && !writes_) begin_claim(stack);
      return;
    case Phase::kFlushing: return;
    case Phase::kPausing:
      pause_was_heard_ = stack.state.await_claim(request_, {}).has_value();
      if (awaits_target_ && !pause_was_heard_ && world_.now() - asked_at_ < kControlTimeout) return;
      pause_was_heard_ &= stack.state.status().holds_claim;
      ++model_.counts.pauses;
      phase_ = Phase::kPaused;
      return process_.stir();
    case Phase::kPaused:
      if (!stops_ring) return begin_claim(stack);
      if (!stopping_) return;
      phase_ = Phase::kClosing;
      stack.control.close();
      return process_.stir();
    case Phase::kClosing: return;
  }
}

}  // namespace farblock::simulation
