#include "bridge/io_forwarder.h"

#include <algorithm>

#include "block/range.h"
#include "os/error.h"
#include "os/memory/bus_guard.h"

namespace farblock::bridge {

using block::Op;

IoForwarder::IoForwarder(Owner& owner, Worker& worker, const DiskAttachment& attachment,
                         Queue queue, std::uint32_t queue_depth)
    : owner_(owner),
      worker_(worker),
      attachment_(attachment),
      info_(attachment.info()),
      queue_(std::move(queue)),
      queue_depth_(queue_depth),
      completes_at_submit_(attachment.tracker().is_local()),
      segments_(info_.max_segments) {}

void IoForwarder::set_policy(const IoPolicy& policy) {
  policy_ = policy;
  wants_claim_ = false;
  worker_.thread->loop().wake(owner_);
}

[[gnu::always_inline]] inline Errc IoForwarder::enqueue(std::span<const Segment> segments,
                                                        std::uint64_t size_bytes,
                                                        const block::ScatterList& rest,
                                                        std::uint64_t tag) {
  const Errc started = current_->op == Op::kRead
                           ? queue_.read(offset_bytes_, segments, tag)
                           : queue_.write(offset_bytes_, segments, tag,
                                          {.force_unit_access = policy_.write_through});
  if (started == Errc::kOk) {
    data_ = rest;
    offset_bytes_ += size_bytes;
  }
  return started;
}

// Queues as many whole blocks as one request of the queue can hold.
Errc IoForwarder::start_transfer(std::uint64_t tag) {
  block::ScatterList rest;
  std::size_t count = 0;
  const auto gather = [&](std::uint64_t limit_bytes) {
    rest = data_;
    std::uint64_t size_bytes = 0;
    for (count = 0; count < segments_.size() && size_bytes < limit_bytes && !rest.empty();) {
      const block::ScatterEntry piece = rest.take_piece(limit_bytes - size_bytes);
      const Buffer& buffer = attachment_.buffer(piece.slot);
      segments_[count++] = buffer.segment(piece.data - buffer.data(), piece.size_bytes);
      size_bytes += piece.size_bytes;
    }
    return size_bytes;
  };
  std::uint64_t size_bytes = gather(info_.max_request_bytes);
  if (!rest.empty()) {
    size_bytes = gather(round_down(size_bytes, info_.block_size_bytes));
    if (size_bytes == 0) return Errc::kInvalidArgument;
  }
  return enqueue({segments_.data(), count}, size_bytes, rest, tag);
}

[[gnu::noinline]] Errc IoForwarder::start_copied_transfer(std::uint64_t tag) {
  if (parts_in_queue_ >= queue_depth_) return Errc::kQueueFull;  // Before any copy is made in vain.
  const auto size_bytes = static_cast<std::uint32_t>(
      round_down(std::min<std::uint64_t>(
                     {data_.size_bytes(), info_.max_request_bytes, BounceBuffer::kMaxPartBytes}),
                 info_.block_size_bytes));
  if (size_bytes == 0) return Errc::kInvalidArgument;
  block::ScatterList rest = data_;
  const auto handle = bounce_->begin(rest, size_bytes, current_->op == Op::kRead, tag);
  // A copy from damaged memory may hold zeros in place of the data, so the request waits for ever.
  if (!handle || (os::any_damage() && owner_.memory_damaged())) return Errc::kQueueFull;
  const Segment segment = bounce_->segment(*handle);
  const Errc started = enqueue({&segment, 1}, size_bytes, rest, *handle << 1 | kCopiedTag);
  if (started != Errc::kOk) bounce_->end(*handle, false);
  return started;
}

[[gnu::always_inline]] inline Errc IoForwarder::start_part() {
  const auto tag = reinterpret_cast<std::uint64_t>(current_);
  if (moves_data(current_->op)) {
    return bounce_ && !data_.empty() ? start_copied_transfer(tag) : start_transfer(tag);
  }
  if (current_->op == Op::kFlush) {
    if (policy_.report_flush && !std::exchange(saw_flush_, true)) attachment_.event_fd().signal();
    return queue_.flush(tag);
  }
  if (current_->op == Op::kDiscard) return queue_.discard(offset_bytes_, current_->size_bytes, tag);
  return queue_.write_zeroes(
      offset_bytes_, current_->size_bytes, tag,
      {.force_unit_access = policy_.write_through, .unmap = current_->unmap});
}

[[gnu::always_inline]] inline void IoForwarder::advance() {
  Request& request = *current_;
  if (!policy_.claimed && changes_volume(request.op)) {
    if (os::now() < policy_.refuse_writes_until) {
      return reject(request, Errc::kBusy, "");  // The claim's refusal has been logged.
    }
    if (!std::exchange(wants_claim_, true)) attachment_.event_fd().signal();
    return;
  }
  do {
    if (const Errc started = start_part(); started != Errc::kOk) {
      if (started == Errc::kQueueFull) return;
      const bool scattered = started == Errc::kInvalidArgument;
      return reject(request, started,
                    scattered ? "a block lies in too many pieces" : describe(started));
    }
    ++request.parts;
    ++parts_in_queue_;
  } while (!data_.empty());
  --request.parts;
  current_ = nullptr;
}

void IoForwarder::forward(Request& request, const block::ScatterList& data) {
  if (!block::is_aligned(request.offset_bytes, request.size_bytes, info_.block_size_bytes)) {
    return reject(request, Errc::kInvalidArgument, "it is not made of whole blocks");
  }
  if (!within(request.offset_bytes, request.size_bytes, policy_.size_bytes)) {
    return reject(request, Errc::kOutOfRange, "it lies past the end of the disk");
  }
  if (info_.read_only && changes_volume(request.op)) {
    return reject(request, Errc::kReadOnly, "the volume is read-only");
  }
  current_ = &request;
  offset_bytes_ = request.offset_bytes;
  data_ = data;
  advance();
}

bool IoForwarder::resume() {
  const std::size_t parts_before = parts_in_queue_;
  advance();
  return !blocked() || parts_in_queue_ != parts_before;
}

[[gnu::noinline]] void IoForwarder::reject(Request& request, Errc cause, std::string_view why) {
  current_ = nullptr;
  request.result = cause;
  if (!why.empty()) owner_.log_failure(request, why);
  if (--request.parts == 0) owner_.complete(request);
}

void IoForwarder::record_failure(Request& request, Errc cause) {
  if (request.result != Errc::kOk) return;
  request.result = cause;
  if (cause != Errc::kDataLost && !attachment_.tracker().first_failure_of_its_kind(cause)) return;
  const initiator::Session& session = attachment_.session();
  if (cause == Errc::kTimedOut || session.ended()) return;  // The session has logged these itself.
  const std::string why = session.explain(cause);
  owner_.log_failure(request, why.empty() ? std::string(describe(cause)) : why);
}

}  // namespace farblock::bridge
