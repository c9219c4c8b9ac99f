// A remote queue's I/O path: sending requests and taking responses.
#include "initiator/native/io_queue.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "os/error.h"

namespace farblock::initiator {
namespace {

constexpr std::uint32_t kUsesUnit = 1 << 16;
static_assert(protocol::kMaxDepth <= kUsesUnit);

struct Header {
  protocol::Request request;
  std::array<protocol::Segment, protocol::kHeaderSegments> segments;
};
static_assert(sizeof(Header) <= fabric::kMaxHeaderBytes);
static_assert(protocol::kHeaderSegments <= fabric::kMaxSlices);

}  // namespace

[[gnu::always_inline]] inline protocol::Segment RemoteQueue::name(const Segment& segment) {
  const auto& memory = static_cast<const RemoteMemory&>(*segment.memory);
  if (memory.index >= names_.size()) names_.resize(memory.index + 1);
  Name& known = names_[memory.index];
  if (known.serial != memory.serial) known = {&memory, memory.serial, false};
  return {memory.index, segment.size_bytes, segment.offset_bytes};
}

Errc RemoteQueue::start(const IoRequest& request) {
  const auto lock = exclude_helpers();
  if (free_.empty()) return Errc::kQueueFull;
  if (context_.state.news() != news_) catch_up();
  Slot& slot = *free_.back();
  free_.pop_back();

  using protocol::Request;
  const auto flags = static_cast<std::uint8_t>(
      (request.options.force_unit_access ? Request::kForceUnitAccess : 0) |
      (request.options.unmap ? Request::kUnmap : 0));
  slot.request = {request.kind,
                  flags,
                  static_cast<std::uint16_t>(request.segments.size()),
                  slot.request.id + kUsesUnit,
                  request.offset_bytes,
                  request.size_bytes};
  protocol::Segment* named = segments_of(slot).data();
  for (const Segment& segment : request.segments) *named++ = name(segment);
  slot.buffers->set(request.segments);
  slot.tag = request.tag;
  slot.since = {};
  if (request.kind == block::Op::kFlush) slot.ticket = context_.flush_tracker.begin_flush();

  if (link_ != Link::kUp || !waiting_.empty() || !send(slot)) {
    slot.state = State::kWaiting;
    waiting_.push_back(&slot);
  }
  return Errc::kOk;
}

[[gnu::noinline]] bool RemoteQueue::send_name(std::uint32_t index) {
  Name& known = names_[index];
  const protocol::RegionName message{.index = index, .descriptor = known.memory->descriptor};
  known.sent = endpoint_->send_active(bytes_of(message), {}, {.silent = true}) == Errc::kOk;
  return known.sent;
}

bool RemoteQueue::send(Slot& slot) {
  const std::span<const protocol::Segment> segments = segments_of(slot);
  for (const protocol::Segment& segment : segments) {
    if (!names_[segment.region].sent && !send_name(segment.region)) return false;
  }
  Header header;
  header.request = slot.request;
  const auto post = [&](std::size_t header_segments, fabric::Slices payload) {
    const Bytes bytes = bytes_of(header).first(sizeof(protocol::Request) +
                                               header_segments * sizeof(protocol::Segment));
    if (endpoint_->send_active(bytes, payload, {.silent = true}) != Errc::kOk) return false;
    slot.state = State::kSent;
    return true;
  };
  if (segments.size() > protocol::kHeaderSegments) {
    return post(0, fabric::Slice(segments.data(), segments.size_bytes()));
  }
  for (std::size_t i = 0; i < segments.size(); ++i) header.segments[i] = segments[i];
  if (slot.request.opcode != block::Op::kWrite || slot.request.length_bytes > inline_write_bytes_) {
    return post(segments.size(), {});
  }
  const auto slice_of = [this](const protocol::Segment& segment) {
    return fabric::Slice(names_[segment.region].memory->bytes.data() + segment.offset_bytes,
                         segment.length_bytes);
  };
  // The usual write is spared the clearing of a whole list.
  if (segments.size() == 1 && slot.request.length_bytes != 0) return post(1, slice_of(segments[0]));
  std::array<fabric::Slice, protocol::kHeaderSegments> data;
  std::size_t count = 0;
  for (const protocol::Segment& segment : segments) {
    if (segment.length_bytes != 0) data[count++] = slice_of(segment);
  }
  return post(segments.size(), std::span(data).first(count));
}

bool RemoteQueue::send_waiting() {
  if (link_ != Link::kUp) return false;
  const auto unsent =
      std::find_if(waiting_.begin(), waiting_.end(), [this](Slot* slot) { return !send(*slot); });
  const bool sent = unsent != waiting_.begin();
  waiting_.erase(waiting_.begin(), unsent);
  return sent;
}

void RemoteQueue::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  // Once the connection is given up, only its end says that a request's memory is free.
  if (link_ != Link::kUp) return;
  Bytes header = message.header();
  const auto response = take<protocol::Response>(header);
  if (!response) return lose({Errc::kProtocol, "the target sent a malformed response"});
  const std::size_t index = response->id % kUsesUnit;
  if (index >= slots_.size()) return;
  Slot& slot = slots_[index];
  if (slot.state != State::kSent || slot.request.id != response->id) return;  // A late one.

  Errc status = response->status == 0 ? Errc::kOk : errc_from_wire(response->status);
  if (slot.request.opcode == block::Op::kFlush) {
    status = context_.flush_tracker.end_flush(slot.ticket, status, link_route_.epoch,
                                              response->failed_syncs);
    slot.failed_flush = status != Errc::kOk;
  } else if (slot.request.opcode != block::Op::kRead && status == Errc::kOk &&
             (slot.request.flags & protocol::Request::kForceUnitAccess) == 0) {
    context_.flush_tracker.note_write(link_route_.epoch, response->failed_syncs);
  }
  complete(slot, status);
}

void RemoteQueue::complete(Slot& slot, Errc status) {
  slot.buffers->clear();
  slot.state = State::kDone;
  slot.status = status;
  done_.push_back(&slot);
}

// What follows a poll of the worker.
[[gnu::always_inline]] inline void RemoteQueue::advance() {
  if (context_.state.news() != news_) catch_up();
  if (waiting_.empty()) return;
  if (route_.ended != Errc::kOk) return fail_hopeless();
  if (link_ == Link::kNone) connect();
  if (send_waiting()) worker_->submit();
}

void RemoteQueue::submit() {
  const auto lock = exclude_helpers();
  advance();
  worker_->submit();
}

std::size_t RemoteQueue::poll(std::span<IoCompletion> out) {
  const auto lock = exclude_helpers();
  confirm_failed_flushes();
  worker_->poll();
  advance();
  if (done_.empty()) return 0;
  const std::size_t count = std::min(out.size(), done_.size());
  for (std::size_t i = 0; i < count; ++i) {
    Slot& slot = *done_[i];
    out[i] = {slot.tag, slot.status};
    slot.state = State::kFree;
    if (slot.failed_flush) [[unlikely]] {
      slot.failed_flush = false;
      ++failed_flushes_given_;
    }
    free_.push_back(&slot);
  }
  done_.erase_first(count);
  return count;
}

std::size_t RemoteQueue::fail_inherited(std::span<IoCompletion> out) {
  std::size_t count = 0;
  for (Slot& slot : slots_) {
    if (count == out.size()) break;
    if (std::exchange(slot.state, State::kFree) == State::kFree) continue;
    out[count++] = {slot.tag, Errc::kDisconnected};
  }
  return count;
}

fabric::Counters RemoteQueue::counters() const {
  const auto lock = exclude_helpers();
  return worker_->counters();
}

bool RemoteQueue::arm() {
  const auto lock = exclude_helpers();
  confirm_failed_flushes();
  advance();
  slept_with_requests_.store(pending(), std::memory_order_relaxed);
  // Arming submits, which may make room for what waits.
  return done_.empty() && worker_->arm() && !send_waiting();
}

}  // namespace farblock::initiator
