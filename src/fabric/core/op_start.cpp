// Turning the next operation into a link's work: directly where it can, and otherwise in frames.
#include "fabric/core/connection.h"
#include "fabric/core/send_queue.h"

namespace farblock::fabric::detail {

using wire::Type;

bool SendQueue::start_next() {
  Op& op = at(next_);
  if (op.post.fence) {
    if (!passes_fence()) return false;
    op.post.fence = false;  // Its own first frames must not hold up its last.
  }
  if (order_ && !is_in_turn(op)) return false;
  bool started = false;
  if (op.kind <= OpKind::kActive) {
    started = start_message(op);
  } else if (op.kind == OpKind::kFlush) {
    started = ask_owner(op, Type::kFlush);
  } else {
    started = start_remote(op);
  }
  if (!started) return false;
  ++next_;
  if (--op.parts != 0) ++running_;
  return true;
}

bool SendQueue::passes_fence() {
  if (running_ != 0 || connection_.offers.count() != 0) return false;
  // On a link of frames alone, the owner carries everything out in order.
  return !unflushed_ || !connection_.link_limits().one_sided || settled();
}

bool SendQueue::is_in_turn(const Op& op) {
  StrictOrder& order = *order_;
  if (op.kind == OpKind::kRead) order.last_read = next_ + 1;
  if (op.kind >= OpKind::kRead) return true;
  // The owner takes a read's bytes as late as it likes. Until they are here, nothing may change
  // them, or tell the peer that it may.
  if (head_ < order.last_read) return false;
  const LinkLimits& limits = connection_.link_limits();
  if (op.kind <= OpKind::kActive || !limits.one_sided || limits.ordered_writes ||
      order.last_write == next_ + 1) {
    return true;
  }
  const StrictOrder::Write write{op.key->key.id, op.offset_bytes, op.offset_bytes + op.size_bytes};
  if (order.conflicts(write)) {
    if (running_ != 0 || (unflushed_ && !settled())) return false;
    order.write_count = 0;
  }
  order.writes[order.write_count++] = write;
  order.last_write = next_ + 1;
  return true;
}

// Sends a flush of our own. Its answer clears the flags that led here.
bool SendQueue::settled() {
  if (!std::exchange(settling_, true)) connection_.outbox.send({Type::kSettle});
  return false;
}

bool SendQueue::deny(Op& op) {
  op.denied = true;
  denials_.note();
  return true;
}

bool SendQueue::on_withdrawn(Op& op) {
  if (connection_.has_feature(wire::kDenials)) return deny(op);
  // Earlier operations end on their own merits.
  if (running_ == 0) connection_.fail(Errc::kAccessDenied, "the peer has withdrawn the region");
  return false;
}

bool SendQueue::taken(Op& op, Posted posted) {
  if (posted == Posted::kWithdrawn) return on_withdrawn(op);
  if (posted == Posted::kPending) ++op.parts;
  return posted != Posted::kBusy;
}

bool SendQueue::send(Op& op, const Frame& frame) {
  return taken(op, connection_.send_frame(next_id(), frame));
}

bool SendQueue::ask_owner(Op& op, Type type, Bytes fields, std::uint8_t flags) {
  const wire::Prefix prefix{
      .type = type, .flags = flags, .value = static_cast<std::uint32_t>(next_)};
  if (!send(op, {bytes_of(prefix), fields})) return false;
  op.awaits_answer = true;
  ++op.parts;
  // Whatever waits for this flush finds the earlier writes done.
  if (type != Type::kRead) unflushed_ = false;
  return true;
}

bool SendQueue::start_message(Op& op) {
  struct {
    wire::Prefix prefix;
    wire::Offer offer;
  } head;
  const bool large = op.size_bytes > connection_.inline_bytes();
  const std::uint64_t payload_bytes = large ? 0 : op.size_bytes;
  const std::uint64_t cost_bytes =
      op.kind == OpKind::kActive ? 0 : payload_bytes + wire::kMessageOverheadBytes;
  if (op.kind == OpKind::kActive ? paused_ : cost_bytes > credit_bytes_) return false;

  constexpr std::array kTypes = {Type::kSend, Type::kTagged, Type::kActive};
  const Le64 tag = op.value;
  head.prefix = {kTypes[static_cast<std::size_t>(op.kind)]};
  Frame frame{bytes_of(head.prefix),
              op.kind == OpKind::kTagged ? bytes_of(tag) : op.arguments.header};
  if (large) {
    if (op.offered == nullptr) {
      op.offered = &connection_.offers.add(op.arguments.slices, op.size_bytes, op.post, next_);
    }
    head.prefix.flags = wire::kLarge;
    head.prefix.value = op.offered->index;
    head.offer = connection_.offers.describe(*op.offered);
    frame.head = bytes_of(head);
  }
  const Cut payload(op.arguments.slices, 0, payload_bytes);
  frame.payload = payload.pieces();
  frame.payload_bytes = payload_bytes;
  if (!send(op, frame)) return false;
  if (large) {
    op.offered->sent = true;
    op.arguments.drop(connection_.argument_store());  // The offer can end first.
  }
  credit_bytes_ -= cost_bytes;
  unflushed_ = true;
  return true;
}

bool SendQueue::start_remote(Op& op) {
  const CachedKey& key = *op.key;
  if (key.state == CachedKey::State::kAsked) return false;
  if (const Errc status = key.check(op.offset_bytes, op.size_bytes, access_for(op.kind));
      status != Errc::kOk) {
    if (key.state >= CachedKey::State::kWithdrawn) return on_withdrawn(op);
    if (running_ != 0) return false;  // Earlier operations end on their own merits.
    connection_.fail(status, key.state == CachedKey::State::kGranted
                                 ? "its region does not allow an access that the descriptor did"
                                 : "the region's key is wrong, or it was withdrawn");
    return false;
  }
  if (denials_.any() && op.kind == OpKind::kWriteWord) {
    if (head_ != next_) return false;
    if (denials_.stops_atomic_write(next_)) return deny(op);
  }
  const wire::Range range{key.key.id, op.offset_bytes, op.size_bytes};
  if (op.kind == OpKind::kSync) return ask_owner(op, Type::kSync, bytes_of(range));

  const bool direct =
      key.direct && op.size_bytes != 0 && connection_.domain().reaches(op.arguments.slices);
  if (op.kind == OpKind::kRead && !direct) {
    // Even an empty read proves that earlier writes arrived.
    if (op.size_bytes == 0) return ask_owner(op, Type::kFlush, {}, wire::kForRead);
    return ask_owner(op, Type::kRead, bytes_of(range),
                     op.arguments.slices.size() == 1 ? wire::kPlaced : 0);
  }
  if (!op.moved && !(direct ? start_direct(op) : write_in_frames(op))) return false;
  op.moved = true;
  unflushed_ = unflushed_ || op.kind != OpKind::kRead;
  if (op.kind != OpKind::kWriteWithImmediate || op.denied || (direct && carries_immediate(op)))
    return true;
  const wire::Prefix prefix{.type = Type::kImmediate,
                            .value = static_cast<std::uint32_t>(op.value)};
  const std::array fields{wire::Named{op.size_bytes}, wire::Named{key.key.id}};
  return send(op, {bytes_of(prefix), bytes_of(fields)});
}

bool SendQueue::carries_immediate(const Op& op) const {
  // A device reports the length in 31 bits, and only of the last piece of a write that it split.
  constexpr std::uint64_t kLargestBytes = std::uint64_t{1} << 30;
  return op.kind == OpKind::kWriteWithImmediate && connection_.link_limits().immediates &&
         op.size_bytes <= kLargestBytes;
}

bool SendQueue::start_direct(Op& op) {
  if (owner_has_writes_) return settled();
  const Cut local(op.arguments.slices, 0, op.kind == OpKind::kWriteWord ? 0 : op.size_bytes);
  Transfer transfer{local.pieces(), op.size_bytes, op.key->direct.get(), op.offset_bytes};
  if (carries_immediate(op)) transfer.immediate = static_cast<std::uint32_t>(op.value);
  return taken(op, connection_.with_link([&](Link& link) {
    switch (op.kind) {
      case OpKind::kRead: return link.read(next_id(), transfer);
      case OpKind::kWriteWord:
        return link.write_word(next_id(), *transfer.region, op.offset_bytes,
                               std::bit_cast<std::uint64_t>(Le64(op.value)));
      default: return link.write(next_id(), transfer);
    }
  }));
}

bool SendQueue::write_in_frames(Op& op) {
  struct {
    wire::Prefix prefix;
    wire::Target target;
  } head{{Type::kWrite}, {op.key->key.id, op.offset_bytes}};
  owner_has_writes_ = true;
  if (op.kind == OpKind::kWriteWord) {
    head.prefix.type = Type::kWriteWord;
    return send(op, {bytes_of(head), bytes_of(Le64(op.value))});
  }
  while (op.moved_bytes < op.size_bytes) {
    const std::size_t size_bytes =
        std::min(op.size_bytes - op.moved_bytes, connection_.chunk_bytes(true));
    const Cut chunk(op.arguments.slices, op.moved_bytes, size_bytes);
    head.target.offset_bytes = op.offset_bytes + op.moved_bytes;
    if (!send(op, {bytes_of(head), {}, chunk.pieces(), size_bytes})) return false;
    op.moved_bytes += size_bytes;
  }
  return true;
}

}  // namespace farblock::fabric::detail
