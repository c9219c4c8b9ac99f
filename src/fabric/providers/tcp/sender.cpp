// Turns frames into the pieces of one gathering send.
#include "fabric/providers/tcp/sender.h"

#include <algorithm>
#include <cstring>

#include "fabric/providers/tcp/wire.h"

namespace farblock::fabric::tcp {

Sender::Sender(Counters& counters, Pipes& pipes, const Stream& stream)
    : counters_(counters), splicer_(pipes), stream_(stream) {
  stage(bytes_of_text(kGreeting));
}

Posted Sender::add(WorkId id, const Frame& frame) {
  const bool copied = is_small(frame);
  const std::size_t head_bytes = frame.head.size() + frame.body.size();
  const std::size_t bytes = sizeof(FramePrefix) + head_bytes + (copied ? frame.payload_bytes : 0);
  const std::size_t pieces = 1 + (copied ? 0 : frame.payload.size());
  if (staged_bytes_ + sizeof(FramePrefix) + bytes > kStagingBytes ||
      end_piece_ + pieces > kMaxPieces || (!copied && next_loan_ - oldest_loan_ == kMaxLoans)) {
    return Posted::kBusy;
  }
  ++counters_.work_requests;
  const bool lends = !copied && can_lend(frame);
  if (train_ &&
      ((!lends && frame.payload_bytes != 0) || train_->heads_bytes + bytes > kMaxTrainHeadBytes ||
       train_->payload_bytes >= kFullTrainBytes)) {
    close_train();
  }
  if (lends && !train_) open_train();
  if (train_) train_->payload_bytes += frame.payload_bytes;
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

bool Sender::can_lend(const Frame& frame) {
  const auto allows_it = [](const Slice& slice) {
    const Registration* registration = registration_of(slice);
    return registration != nullptr && registration->allows_zero_copy_send;
  };
  if (!lends_pages_.value_or(true) || !std::ranges::all_of(frame.payload, allows_it)) return false;
  // A page that was lent cannot be taken back: its holder sees what is written to it later, also
  // after the connection has ended. So it goes only to those who are trusted with this process.
  if (!lends_pages_) lends_pages_ = !stream_.is_secure() && stream_.peer_is_own_user_or_root();
  return lends_pages_.value_or(false);
}

void Sender::open_train() {
  std::byte* const prefix = staging_.data() + staged_bytes_;
  stage(bytes_of(FramePrefix{}));
  train_ = {.heads_piece = end_piece_ - 1, .first_loan = next_loan_, .prefix = prefix};
}

void Sender::close_train() {
  if (!train_) return;
  const FramePrefix prefix{kTrain, static_cast<std::uint32_t>(train_->heads_bytes)};
  std::memcpy(train_->prefix, &prefix, sizeof(prefix));
  // Later heads have moved the payloads back.
  for (std::size_t i = train_->first_loan; i != next_loan_; ++i) {
    loans_[i % kMaxLoans].end = added_bytes_;
  }
  if (train_->payload_bytes >= kLentTrainBytes) {
    for (std::size_t i = train_->heads_piece + 1; i != end_piece_; ++i) lent_[i] = true;
  }
  train_.reset();
}

[[gnu::always_inline]] inline void Sender::stage(Bytes bytes) {
  if (bytes.empty()) return;
  std::byte* start = staging_.data() + staged_bytes_;
  std::memcpy(start, bytes.data(), bytes.size());
  staged_bytes_ += bytes.size();
  if (!train_) return add_piece(start, bytes.size());
  pieces_[train_->heads_piece].iov_len += bytes.size();
  train_->heads_bytes += bytes.size();
  added_bytes_ += bytes.size();
}

[[gnu::always_inline]] inline void Sender::add_piece(std::byte* start, std::size_t size_bytes) {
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
  if (has_damage({&pieces_[first_piece_], end_piece_ - first_piece_})) return EFAULT;
  close_train();
  const std::uint64_t sent_before = sent_bytes_;
  Moved moved;
  for (bool full = false; !full && moved.error == 0 && unsent_bytes() != 0;) {
    moved = send_run(stream, full);
  }
  if (sent_bytes_ != sent_before) ++counters_.doorbells;
  if (unsent_bytes() == 0) {
    staged_bytes_ = first_piece_ = end_piece_ = 0;
    lent_.reset();
  }
  return moved.error;
}

// The first pieces, as far as all are lent or none is.
Moved Sender::send_run(Stream& stream, bool& full) {
  const bool lent = lent_[first_piece_];
  std::size_t end = lent_.none() ? end_piece_ : first_piece_ + 1;
  while (end < end_piece_ && lent_[end] == lent) ++end;
  const std::span<iovec> run(&pieces_[first_piece_], end - first_piece_);
  if (const auto spliced = lent ? splicer_.send(stream.fd(), run) : std::nullopt) {
    skip(spliced->size_bytes);
    full = splicer_.is_blocked();
    return *spliced;
  }
  const Moved moved = end < end_piece_ ? send_plain(stream.fd(), run, true) : stream.send(run);
  skip(moved.size_bytes);
  full = first_piece_ != end;
  return moved;
}

void Sender::skip(std::size_t size_bytes) {
  sent_bytes_ += size_bytes;
  while (size_bytes != 0 && size_bytes >= pieces_[first_piece_].iov_len) {
    size_bytes -= pieces_[first_piece_++].iov_len;
  }
  if (size_bytes == 0) return;
  iovec& cut = pieces_[first_piece_];
  cut = {static_cast<std::byte*>(cut.iov_base) + size_bytes, cut.iov_len - size_bytes};
}

}  // namespace farblock::fabric::tcp
