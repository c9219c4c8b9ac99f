// A client's claim, as BlkDevice, Backing and Session steer it, and its write marks.
#include "simulation/client.h"
#include "simulation/client_stack.h"
#include "simulation/server.h"

namespace farblock::simulation {

using initiator::ClaimRequestId;
using Access = initiator::AttachOptions::Access;

void Client::pause() {
  if (role_ != Role::kBridge || ended_) return;
  guest_.paused = true;
  process_.stir();
}

void Client::resume() {
  guest_.paused = guest_.has_left;
  asks_again_ = true;
  process_.stir();
}

void Client::stop() {
  if (role_ != Role::kBridge) return;
  stopping_ = true;
  if (!guest_.has_left) application_.may_lose_claim = true;
  process_.stir();
}

void Client::reattach(Access access) {
  stack_->attachment.reattach(ClaimRequestId{++intents_}, guest_.attach_options(access));
  asked_at_ = world_.now();
  process_.stir();
}

void Client::begin_claim() {
  world_.trace("{} claims", application_.name);
  asks_again_ = writes_ = false;
  if (phase_ != Phase::kWorking) guest_.start_ring();
  if (!guest_.has_read) guest_.history.note_no_reads();
  stack_->flush_tracker.mirror_to(&guest_.resume);
  phase_ = Phase::kClaiming;
  reattach(Access::kWrite);
}

void Client::follow_claim() {
  const Result<> claimed = stack_->state.wait(ClaimRequestId{intents_}, {});
  if (stack_->state.route().session == 0 || (!claimed && claimed.error().code == Errc::kTimedOut)) {
    return;
  }
  if (claimed) guest_.history.note_claim();
  guest_.history.note_reading(stack_->state.status().reading_since);
  begin_work(claimed.has_value());
}

void Client::begin_work(bool writes) {
  writes_ = writes;
  phase_ = Phase::kWorking;
  if (!writes) return;
  model_.attached(application_, stack_->state.route().session);
  model_.claimed(application_);
}

// The bridge's own flush, of which the guest hears nothing.
void Client::begin_pause() {
  world_.trace("{}'s ring stops", application_.name);
  guest_.stop_ring();
  // Nothing tells it from a clone that is booting.
  if (!guest_.has_used_ring() && model_.is_orderly) application_.may_lose_claim = true;
  writes_ = false;
  if (!stack_->flush_tracker.needs_flush()) return finish_pause(Errc::kOk);
  phase_ = Phase::kFlushing;
  const Errc started =
      stack_->queues.front()->start({.kind = block::Op::kFlush, .tag = kLastFlush});
  if (started != Errc::kOk) world_.violate("an idle queue took no flush");
  process_.stir();
}

void Client::finish_pause(Errc flushed) {
  if (flushed != Errc::kOk && !stack_->flush_tracker.needs_flush())
    stack_->flush_tracker.note_loss();
  awaits_target_ = stack_->state.route().session != 0;
  stopping_ ? stack_->flush_tracker.note_release() : stack_->flush_tracker.mirror_to(nullptr);
  phase_ = Phase::kPausing;
  reattach(stopping_ ? Access::kRead : Access::kPause);
}

void Client::steer_claim() {
  const bool stops_ring = guest_.paused || stopping_;
  switch (phase_) {
    case Phase::kOpening:
      if (role_ != Role::kBridge) return begin_work(role_ == Role::kWriter);
      phase_ = Phase::kPaused;
      return process_.stir();
    case Phase::kClaiming: return follow_claim();
    case Phase::kWorking:
      if (in_flight_ != 0 || role_ != Role::kBridge) return;
      if (stops_ring) return begin_pause();
      if (asks_again_ && !writes_) begin_claim();
      return;
    case Phase::kFlushing: return;
    case Phase::kPausing:
      pause_was_heard_ = stack_->state.wait(ClaimRequestId{intents_}, {}).has_value();
      if (awaits_target_ && !pause_was_heard_ && world_.now() - asked_at_ < kControlTimeout) return;
      pause_was_heard_ &= stack_->state.status().holds_claim;
      ++model_.tally.pauses;
      phase_ = Phase::kPaused;
      return process_.stir();
    case Phase::kPaused:
      if (!stops_ring) return begin_claim();
      if (!stopping_) return;
      phase_ = Phase::kClosing;
      stack_->attachment.close();
      return process_.stir();
    case Phase::kClosing: return;
  }
}

// A reader takes one mark after another, as long as it has requests to make.
void Client::take_marks() {
  if (!mark_wanted_) {
    if (wanted_ == 0) return;
    mark_wanted_ = {stack_->state.want_mark(), model_.landed()};
    return process_.stir();
  }
  const auto mark = stack_->state.await_mark(mark_wanted_->ticket, {});
  if (!mark) return;
  if (last_mark_ && block::written_between(*last_mark_, *mark) == block::Written::kNo) {
    ++model_.tally.unwritten_spans;
    if (mark_wanted_->landed != landed_by_last_mark_) {
      world_.violate("{} was told that nothing was written between two marks", application_.name);
    }
  }
  last_mark_ = *mark;
  landed_by_last_mark_ = model_.landed();
  mark_wanted_.reset();
}

}  // namespace farblock::simulation
