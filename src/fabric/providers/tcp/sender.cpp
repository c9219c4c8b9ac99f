#include "fabric/providers/tcp/sender.h"

#include <algorithm>
#include <cstring>

#include "fabric/providers/tcp/wire.h"

namespace farblock::fabric::tcp {

Sender::Sender(Counters& counters, net::SplicePipePool& pipes, net::Stream& stream)
    : counters_(counters), splicer_(pipes), stream_(stream) {
  copy_in(bytes_of_text(kGreeting));
}

Posted Sender::add(WorkId id, const Frame& frame) {
  const bool copied = is_small(frame);
  const std::size_t head_bytes = frame.head.size() + frame.body.size();
  const std::size_t bytes = sizeof(FramePrefix) + head_bytes + (copied ? frame.payload_bytes : 0);
  const std::size_t iovecs = 1 + (copied ? 0 : frame.payload.size());
  if (buffered_bytes_ + sizeof(FramePrefix) + bytes > kCopyBufferBytes ||
      end_iovec_ + iovecs > kMaxIovecs ||
      (!copied && next_pending_ - oldest_pending_ == kMaxPending)) {
    return Posted::kBusy;
  }
  ++counters_.work_requests;
  const bool splices = !copied && can_splice(frame);
  const bool batched = splices || (!copied && frame.allows_look_ahead && !stream_.is_secure() &&
                                   frame.payload_bytes < kBulkPayloadBytes);
  if (batch_) {
    const bool joins = frame.payload_bytes == 0 || (batched && splices == batch_->may_splice);
    if (!joins || batch_->heads_bytes + bytes > kMaxBatchHeadBytes ||
        batch_->payload_bytes >= kMaxBatchBytes) {
      close_batch();
    }
  }
  if (batched && !batch_) open_batch(splices);
  if (batch_) batch_->payload_bytes += frame.payload_bytes;
  copy_in(bytes_of(FramePrefix{static_cast<std::uint32_t>(head_bytes),
                               static_cast<std::uint32_t>(frame.payload_bytes)}));
  copy_in(frame.head);
  copy_in(frame.body);
  if (copied) {
    for (const Slice& slice : frame.payload) copy_in({slice.data, slice.size_bytes});
    counters_.copied_bytes += frame.payload_bytes;
    return Posted::kDone;
  }
  for (const Slice& slice : frame.payload) add_iovec(slice.data, slice.size_bytes);
  pending_[next_pending_++ % kMaxPending] = {id, added_bytes_};
  return Posted::kPending;
}

bool Sender::can_splice(const Frame& frame) {
  const auto allows_it = [](const Slice& slice) {
    const Registration* registration = registration_of(slice);
    return registration != nullptr && registration->allows_zero_copy_send;
  };
  if (!may_splice_.value_or(true) || !std::ranges::all_of(frame.payload, allows_it)) return false;
  // A spliced page cannot be taken back: the peer sees what is written to it later, even after the
  // connection has ended. So it goes only to peers that are trusted with this process.
  if (!may_splice_) may_splice_ = !stream_.is_secure() && stream_.peer_is_own_user_or_root();
  return may_splice_.value_or(false);
}

void Sender::open_batch(bool may_splice) {
  std::byte* const prefix = copy_buffer_.data() + buffered_bytes_;
  copy_in(bytes_of(FramePrefix{}));
  batch_ = {.heads_iovec = end_iovec_ - 1,
            .first_pending = next_pending_,
            .prefix = prefix,
            .may_splice = may_splice};
}

void Sender::close_batch() {
  if (!batch_) return;
  const FramePrefix prefix{kBatchMarker, static_cast<std::uint32_t>(batch_->heads_bytes)};
  std::memcpy(batch_->prefix, &prefix, sizeof(prefix));
  // Later heads have moved the payloads back.
  for (std::size_t i = batch_->first_pending; i != next_pending_; ++i) {
    pending_[i % kMaxPending].end = added_bytes_;
  }
  if (batch_->may_splice && batch_->payload_bytes >= kMinSplicedBytes) {
    for (std::size_t i = batch_->heads_iovec + 1; i != end_iovec_; ++i) spliced_[i] = true;
  }
  batch_.reset();
}

[[gnu::always_inline]] inline void Sender::copy_in(Bytes bytes) {
  if (bytes.empty()) return;
  std::byte* start = copy_buffer_.data() + buffered_bytes_;
  std::memcpy(start, bytes.data(), bytes.size());
  buffered_bytes_ += bytes.size();
  if (!batch_) return add_iovec(start, bytes.size());
  iovecs_[batch_->heads_iovec].iov_len += bytes.size();
  batch_->heads_bytes += bytes.size();
  added_bytes_ += bytes.size();
}

[[gnu::always_inline]] inline void Sender::add_iovec(std::byte* start, std::size_t size_bytes) {
  if (size_bytes == 0) return;
  added_bytes_ += size_bytes;
  if (end_iovec_ != 0) {
    iovec& last = iovecs_[end_iovec_ - 1];
    if (static_cast<std::byte*>(last.iov_base) + last.iov_len == start) {
      last.iov_len += size_bytes;
      return;
    }
  }
  iovecs_[end_iovec_++] = {start, size_bytes};
}

int Sender::flush() {
  if (unsent_bytes() == 0) return stream_.holds_output() ? stream_.send({}).error : 0;
  if (net::has_damage({&iovecs_[first_iovec_], end_iovec_ - first_iovec_})) return EFAULT;
  close_batch();
  const std::uint64_t sent_before = sent_bytes_;
  net::IoResult io;
  for (bool full = false; !full && io.error == 0 && unsent_bytes() != 0;) {
    io = send_run(full);
  }
  if (sent_bytes_ != sent_before) ++counters_.doorbells;
  if (unsent_bytes() == 0) {
    buffered_bytes_ = first_iovec_ = end_iovec_ = 0;
    spliced_.reset();
  }
  return io.error;
}

// Sends the longest run of leading iovecs that are all spliced or all copied.
net::IoResult Sender::send_run(bool& full) {
  const bool is_spliced = spliced_[first_iovec_];
  std::size_t end = spliced_.none() ? end_iovec_ : first_iovec_ + 1;
  while (end < end_iovec_ && spliced_[end] == is_spliced) ++end;
  const std::span<iovec> run(&iovecs_[first_iovec_], end - first_iovec_);
  if (const auto spliced = is_spliced ? splicer_.send(stream_.fd(), run) : std::nullopt) {
    skip(spliced->size_bytes);
    full = splicer_.is_blocked();
    return *spliced;
  }
  const net::IoResult io =
      end < end_iovec_ ? net::send_plain(stream_.fd(), run, true) : stream_.send(run);
  skip(io.size_bytes);
  full = first_iovec_ != end;
  return io;
}

void Sender::skip(std::size_t size_bytes) {
  sent_bytes_ += size_bytes;
  while (size_bytes != 0 && size_bytes >= iovecs_[first_iovec_].iov_len) {
    size_bytes -= iovecs_[first_iovec_++].iov_len;
  }
  if (size_bytes == 0) return;
  iovec& cut = iovecs_[first_iovec_];
  cut = {static_cast<std::byte*>(cut.iov_base) + size_bytes, cut.iov_len - size_bytes};
}

}  // namespace farblock::fabric::tcp
