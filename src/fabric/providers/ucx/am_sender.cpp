// Fills, sends and frees message slots.
#include "fabric/providers/ucx/am_sender.h"

#include <algorithm>

#include "os/error.h"
#include "os/random.h"

namespace farblock::fabric::ucx {

Outbox::Outbox(Channel& channel, Transfers& transfers, Counters& counters)
    : channel_(channel), transfers_(transfers), counters_(counters), label_(os::random_id()) {}

void Outbox::Slot::append(Bytes more) {
  std::copy(more.begin(), more.end(), bytes.begin() + size_bytes);
  size_bytes += more.size();
}

Outbox::Slot* Outbox::open_slot() {
  if (opened_ - freed_ == slots_.size()) advance();
  if (opened_ - freed_ == slots_.size()) return nullptr;
  Slot& slot = at(opened_++);
  slot.after_writes = 0;
  slot.size_bytes = 0;
  slot.append(bytes_of(MessageHead{label_, sequence_++}));
  return &slot;
}

Outbox::Slot* Outbox::slot_for(std::size_t size_bytes, std::uint64_t after_writes) {
  if (sent_ == opened_) return open_slot();
  Slot& last = at(opened_ - 1);
  // Joining must not make the frames that are there wait for a later flush than they need.
  const bool same_flush =
      last.after_writes == after_writes || last.after_writes > transfers_.flushing();
  return same_flush && size_bytes <= message_bytes_ - last.size_bytes ? &last : open_slot();
}

bool Outbox::add(const Frame& frame) {
  const std::size_t head_bytes = frame.head.size() + frame.body.size();
  FARBLOCK_ASSERT(head_bytes <= kMaxFrameHeadBytes && frame.payload_bytes <= kFramePayloadBytes);
  const std::uint64_t after_writes = transfers_.await_writes();
  Slot* slot = slot_for(sizeof(FrameHead) + head_bytes + frame.payload_bytes, after_writes);
  if (slot == nullptr) return false;
  slot->after_writes = after_writes;
  slot->append(bytes_of(FrameHead{static_cast<std::uint16_t>(head_bytes),
                                  static_cast<std::uint16_t>(frame.payload_bytes)}));
  slot->append(frame.head);
  slot->append(frame.body);
  for (const Slice& slice : frame.payload) slot->append({slice.data, slice.size_bytes});
  ++counters_.work_requests;
  counters_.copied_bytes += frame.payload_bytes;
  return true;
}

bool Outbox::add_last() { return open_slot() != nullptr; }

void Outbox::advance() {
  while (sent_ < opened_ && at(sent_).after_writes <= transfers_.landed() && channel_.usable()) {
    Slot& slot = at(sent_++);
    channel_.send(slot.request, Topic::kFrames, {slot.bytes.data(), slot.size_bytes});
    ++counters_.doorbells;
  }
  while (freed_ < sent_ && !at(freed_).request.running()) ++freed_;
  // A link that keeps up then uses only its first slots, which stay in the cache.
  if (empty()) freed_ = sent_ = opened_ = 0;
}

}  // namespace farblock::fabric::ucx
