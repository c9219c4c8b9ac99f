// What becomes of a vhost: queue's requests while its server is gone or does not answer.
#include <algorithm>

#include "initiator/vhost/queue.h"

namespace farblock::initiator {

void VhostQueue::catch_up() {
  news_ = link_->news();
  const VhostRing::State state = shared_->state;
  const bool may_send = state == VhostRing::State::kRunning && !link_->held();
  // The answers to requests that were given up come out before their frames are used again.
  may_send_ = false;
  take_answers();
  if (state == VhostRing::State::kBroken) rewind();
  if (state == VhostRing::State::kRunning) epoch_ = shared_->epoch;
  may_send_ = may_send;
  if (free_.size() + finished_.size() == slots_.size()) return;
  fail_hopeless();
  for (std::size_t id = 0; may_send_ && id < slots_.size(); ++id) {
    if (slots_[id].state == State::kWaiting) send(static_cast<std::uint16_t>(id));
  }
}

void VhostQueue::rewind() {
  for (Slot& slot : slots_) {
    if (slot.state == State::kAtDevice) slot.state = State::kWaiting;
  }
  ring_.rewind();
  shared_->state = VhostRing::State::kDown;
  link_->offer_again();
}

void VhostQueue::fail_hopeless() {
  const TimePoint now = link_->time();
  const Duration timeout = link_->io_timeout();
  const Errc failure = link_->failure();
  for (std::size_t index = 0; index < slots_.size(); ++index) {
    Slot& slot = slots_[index];
    const auto id = static_cast<std::uint16_t>(index);
    if (slot.state == State::kIdle) continue;
    if (slot.since == TimePoint()) slot.since = now;
    const bool expired = timeout != Duration::zero() && now - slot.since > timeout;
    if (failure == Errc::kOk && !expired) continue;
    if (slot.state == State::kAtDevice && !take_back(id)) continue;
    if (failure == Errc::kOk) link_->note_timeout();
    finish(id, failure == Errc::kOk ? Errc::kTimedOut : failure);
  }
}

// Whether the request's memory is out of the server's reach now.
bool VhostQueue::take_back(std::uint16_t id) {
  const std::span<Piece> pieces = pieces_of(id);
  if (!std::all_of(pieces.begin(), pieces.end(),
                   [](const Piece& piece) { return piece.memory->detach(); })) {
    // The next server finds a request that touches nothing.
    if (!shared_->change(VhostRing::State::kDown, VhostRing::State::kEditing)) return false;
    describe_chain(id, virtio::blk::Type::kGetSerial, 0);
    shared_->state = VhostRing::State::kDown;
  }
  if (slots_[id].type == virtio::blk::Type::kFlush) shared_->frames[id].abandoned_flush = true;
  if (ring_.publish()) shared_->kick.signal();
  may_send_ = false;
  link_->hold_for(*shared_);
  return true;
}

}  // namespace farblock::initiator
