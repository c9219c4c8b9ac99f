#include "fabric/core/control_frame_queue.h"

#include "fabric/core/prefetch.h"

namespace farblock::fabric::detail {

void ControlFrameQueue::send(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  Item item{
      .prefix = prefix, .fields_bytes = fields.size(), .payload = {payload.data(), payload.size()}};
  std::copy(fields.begin(), fields.end(), item.fields.begin());
  push(item);
}

void ControlFrameQueue::refuse(const Error& error) {
  if (!connection_.alive()) return;
  const Bytes reason = connection_.linger(error);
  send({.type = wire::Type::kFailure, .value = static_cast<std::uint32_t>(error.code)}, {}, reason);
}

void ControlFrameQueue::stream(const wire::Prefix& prefix, PinnedPayload& source,
                               std::uint64_t offset_bytes, std::uint64_t size_bytes, bool placed,
                               bool allows_look_ahead) {
  source.retain();
  push({.prefix = prefix,
        .source = &source,
        .offset_bytes = offset_bytes,
        .left_bytes = size_bytes,
        .chunk_bytes = connection_.chunk_bytes(placed),
        .allows_look_ahead = allows_look_ahead});
}

void ControlFrameQueue::push(Item item) {
  if (waiting_.empty() && try_send(item)) return;
  waiting_.push(item);
  // Enough to answer all of a peer's operations, receives and rkeys at the greatest depth.
  constexpr std::size_t kMaxWaiting = 4 * kMaxDepth;
  if (waiting_.size() > kMaxWaiting)
    connection_.fail_for_violation("it keeps asking, and takes no answers");
}

bool ControlFrameQueue::try_send(Item& item) {
  if (item.source == nullptr) {
    const std::span<const Slice> payload(&item.payload, item.payload.size_bytes != 0 ? 1 : 0);
    const Frame frame{bytes_of(item.prefix),
                      {item.fields.data(), item.fields_bytes},
                      payload,
                      item.payload.size_bytes};
    return connection_.send_frame(kNoWork, frame) != Posted::kBusy;
  }
  while (item.left_bytes > 0) {
    const std::size_t size_bytes = std::min(item.left_bytes, item.chunk_bytes);
    const SliceRange chunk(item.source->slices(), item.offset_bytes, size_bytes);
    if (item.allows_look_ahead) prefetch_for_sending(chunk.pieces().front());
    const Posted posted = connection_.send_frame(
        item.source->work_id(),
        {bytes_of(item.prefix), {}, chunk.pieces(), size_bytes, item.allows_look_ahead});
    if (posted == Posted::kBusy) return false;
    item.source->retain();
    if (posted == Posted::kDone) item.source->release();  // It counts as progress.
    item.offset_bytes += size_bytes;
    item.left_bytes -= size_bytes;
  }
  item.source->release();
  return true;
}

bool ControlFrameQueue::holds(Bytes payload) {
  for (std::size_t i = 0; i < waiting_.size() && !payload.empty(); ++i) {
    if (waiting_[i].payload.data == payload.data()) return true;
  }
  return false;
}

void ControlFrameQueue::resume() {
  while (!waiting_.empty() && try_send(waiting_.front())) waiting_.pop();
}

void ControlFrameQueue::clear() {
  while (!waiting_.empty()) {
    if (PinnedPayload* source = waiting_.pop().source) source->release();
  }
}

}  // namespace farblock::fabric::detail
