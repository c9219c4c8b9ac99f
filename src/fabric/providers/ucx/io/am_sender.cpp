#include "fabric/providers/ucx/io/am_sender.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::fabric::ucx {

void AmSender::Slot::append(Bytes more) {
  std::copy(more.begin(), more.end(), bytes.begin() + size_bytes);
  size_bytes += more.size();
}

AmSender::Slot* AmSender::open_slot() {
  if (opened_ - freed_ == slots_.size()) advance();
  if (opened_ - freed_ == slots_.size()) return nullptr;
  Slot& slot = at(opened_++);
  slot.after_writes = 0;
  slot.size_bytes = 0;
  slot.append(bytes_of(MessageHeader{label_, sequence_++}));
  return &slot;
}

AmSender::Slot* AmSender::slot_for(std::size_t size_bytes, std::uint64_t after_writes) {
  if (sent_ == opened_) return open_slot();
  Slot& last = at(opened_ - 1);
  // Joining must not make the frames that are there wait for a later flush than they need.
  const bool same_flush =
      last.after_writes == after_writes || last.after_writes > transfers_.flushing();
  return same_flush && size_bytes <= message_bytes_ - last.size_bytes ? &last : open_slot();
}

bool AmSender::add(const Frame& frame) {
  const std::size_t head_bytes = frame.head.size() + frame.body.size();
  FARBLOCK_ASSERT(head_bytes <= kMaxFrameHeadBytes && frame.payload_bytes <= kFramePayloadBytes);
  const std::uint64_t after_writes = transfers_.await_writes();
  Slot* slot = slot_for(sizeof(FrameHeader) + head_bytes + frame.payload_bytes, after_writes);
  if (slot == nullptr) return false;
  slot->after_writes = after_writes;
  slot->append(bytes_of(FrameHeader{static_cast<std::uint16_t>(head_bytes),
                                    static_cast<std::uint16_t>(frame.payload_bytes)}));
  slot->append(frame.head);
  slot->append(frame.body);
  for (const Slice& slice : frame.payload) slot->append({slice.data, slice.size_bytes});
  ++counters_.work_requests;
  counters_.copied_bytes += frame.payload_bytes;
  return true;
}

void AmSender::advance() {
  while (sent_ < opened_ && at(sent_).after_writes <= transfers_.flushed() && endpoint_.usable()) {
    Slot& slot = at(sent_++);
    endpoint_.send(slot.request, AmId::kFrames, {slot.bytes.data(), slot.size_bytes});
    ++counters_.doorbells;
  }
  while (freed_ < sent_ && !at(freed_).request.running()) ++freed_;
  // A link that keeps up then uses only its first slots, which stay in the cache.
  if (empty()) freed_ = sent_ = opened_ = 0;
}

}  // namespace farblock::fabric::ucx
