// Turns frames into the pieces of one gathering send.
#include "fabric/tcp/sender.h"

#include <cstring>

#include "fabric/tcp/wire.h"

namespace farblock::fabric::tcp {

Sender::Sender(Counters& counters) : counters_(counters) { stage(bytes_of_text(kGreeting)); }

Posted Sender::add(WorkId id, const Frame& frame) {
  const bool copied = is_small(frame);
  const std::size_t head_bytes = frame.head.size() + frame.body.size();
  const std::size_t bytes = sizeof(FramePrefix) + head_bytes + (copied ? frame.payload_bytes : 0);
  const std::size_t pieces = 1 + (copied ? 0 : frame.payload.size());
  if (staged_bytes_ + bytes > kStagingBytes || end_piece_ + pieces > kMaxPieces ||
      (!copied && next_loan_ - oldest_loan_ == kMaxLoans)) {
    return Posted::kBusy;
  }
  ++counters_.work_requests;
  stage(bytes_of(FramePrefix{static_cast<std::uint32_t>(head_bytes),
                             static_cast<std::uint32_t>(frame.payload_bytes)}));
  stage(frame.head);
  stage(frame.body);
  if (copied) {
    for (const Slice& slice : frame.payload) stage({slice.data, slice.size_bytes});
    counters_.copied_bytes += frame.payload_bytes;
    return Posted::kDone;
  }
  for (const Slice& slice : frame.payload) add_piece(slice.data, slice.size_bytes);
  loans_[next_loan_++ % kMaxLoans] = {id, added_bytes_};
  return Posted::kPending;
}

void Sender::stage(Bytes bytes) {
  if (bytes.empty()) return;
  std::byte* start = staging_.data() + staged_bytes_;
  std::memcpy(start, bytes.data(), bytes.size());
  staged_bytes_ += bytes.size();
  add_piece(start, bytes.size());
}

void Sender::add_piece(std::byte* start, std::size_t size_bytes) {
  if (size_bytes == 0) return;
  added_bytes_ += size_bytes;
  if (end_piece_ != 0) {
    iovec& last = pieces_[end_piece_ - 1];
    if (static_cast<std::byte*>(last.iov_base) + last.iov_len == start) {
      last.iov_len += size_bytes;
      return;
    }
  }
  pieces_[end_piece_++] = {start, size_bytes};
}

int Sender::flush(Stream& stream) {
  if (unsent_bytes() == 0) return stream.holds_output() ? stream.send({}).error : 0;
  const Moved moved = stream.send({&pieces_[first_piece_], end_piece_ - first_piece_});
  if (moved.size_bytes == 0) return moved.error;
  ++counters_.doorbells;
  sent_bytes_ += moved.size_bytes;
  if (unsent_bytes() == 0) {
    staged_bytes_ = first_piece_ = end_piece_ = 0;
    return moved.error;
  }
  std::size_t rest = moved.size_bytes;
  while (rest >= pieces_[first_piece_].iov_len) rest -= pieces_[first_piece_++].iov_len;
  iovec& cut = pieces_[first_piece_];
  cut = {static_cast<std::byte*>(cut.iov_base) + rest, cut.iov_len - rest};
  return moved.error;
}

}  // namespace farblock::fabric::tcp
