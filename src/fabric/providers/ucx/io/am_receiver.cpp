// Parses what the peer sent, which may be anything.
#include "fabric/providers/ucx/io/am_receiver.h"

#include "fabric/providers/ucx/io/message.h"

namespace farblock::fabric::ucx {

void AmReceiver::receive(Bytes message, bool may_deliver) {
  constexpr std::uint64_t kMaxPending = 1024;
  if (over()) return;
  const bool fits = message.size() <= kMessageBytes;
  const auto head = take<MessageHeader>(message);
  if (!fits || !head || head->sequence - next_sequence_ >= kMaxPending ||
      (state_ == State::kOpen && head->label != peer_label_)) {
    state_ = State::kBroken;
    return;
  }
  state_ = State::kOpen;
  peer_label_ = head->label;
  if (may_deliver && head->sequence == next_sequence_) {
    deliver(message);
    deliver_pending();
  } else if (!pending_.try_emplace(head->sequence, message.begin(), message.end()).second) {
    state_ = State::kBroken;
  }
}

void AmReceiver::deliver_pending() {
  while (!over() && has_pending() && pending_.begin()->first == next_sequence_) {
    deliver(pending_.extract(pending_.begin()).mapped());
  }
}

void AmReceiver::deliver(Bytes frames) {
  ++next_sequence_;
  if (frames.empty()) state_ = State::kEnded;
  while (!frames.empty()) {
    const auto frame = take<FrameHeader>(frames);
    if (!frame || frame->head_bytes > kMaxFrameHeadBytes ||
        frame->payload_bytes > kFramePayloadBytes ||
        !within(frame->head_bytes, frame->payload_bytes, frames.size())) {
      state_ = State::kBroken;
      return;
    }
    const Bytes head = frames.first(frame->head_bytes);
    const Bytes payload = frames.subspan(head.size(), frame->payload_bytes);
    frames = frames.subspan(head.size() + payload.size());
    if (events_ != nullptr) events_->on_frame(head, payload);
  }
}

}  // namespace farblock::fabric::ucx
