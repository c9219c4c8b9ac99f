#include "fabric/core/send_queue.h"

#include <bit>

namespace farblock::fabric::detail {

using wire::Type;

namespace {

struct WriteHead {
  wire::Prefix prefix;
  wire::Target target;
};

}  // namespace

void SendQueue::set_depth(std::uint32_t depth) {
  depth_ = depth;
  mask_ = std::bit_ceil(depth) - 1;
  ops_ = std::make_unique<Op[]>(mask_ + 1);
}

void SendQueue::keep_strict_order() {
  order_ = std::make_unique<StrictOrder>();
  update_fast_path();
}

void SendQueue::start(std::uint32_t credit_bytes) {
  started_ = true;
  update_fast_path();
  credit_bytes_ = credit_bytes;
  resume();
}

[[gnu::always_inline]] inline Errc SendQueue::validate(const OpRequest& request,
                                                       std::uint64_t& size_bytes) const {
  const std::optional<std::uint64_t> total_bytes = total_size(request.slices);
  if (!total_bytes || request.header.size() > kMaxHeaderBytes) return Errc::kInvalidArgument;
  size_bytes = *total_bytes;
  if (request.region == nullptr) return Errc::kOk;
  for (const Slice& slice : request.slices) {
    if (slice.size_bytes != 0 && !connection_.domain().has_registered(slice))
      return Errc::kInvalidArgument;
  }
  if (request.kind == OpKind::kWriteWord || is_atomic(request.kind)) {
    size_bytes = sizeof(request.value);
    if (request.offset_bytes % size_bytes != 0) return Errc::kInvalidArgument;
  } else if (request.kind == OpKind::kSync) {
    size_bytes = request.value;
    if (!request.region->persistent) return Errc::kUnsupported;
  }
  if (!allows(request.region->access, access_for(request.kind))) return Errc::kAccessDenied;
  return within(request.offset_bytes, size_bytes, request.region->size_bytes) ? Errc::kOk
                                                                              : Errc::kOutOfRange;
}

Errc SendQueue::enqueue(const OpRequest& request) {
  std::uint64_t size_bytes = 0;
  if (const Errc status = validate(request, size_bytes); status != Errc::kOk) return status;
  if (!has_room()) return Errc::kQueueFull;

  const std::uint64_t sequence = tail_;
  Op& op = append(request, size_bytes);
  const bool started = next_ == sequence && started_ && start_next();
  if (started) op.arguments.header = {};
  // RendezvousSends keeps the arguments of a large send that has started.
  if (op.parts != 0 && (!started || op.large_send == nullptr)) {
    op.arguments.keep(op.arguments.slices, connection_.argument_store());
  }
  end_post(op, sequence);
  return Errc::kOk;
}

void SendQueue::resume() {
  if (!started_ || next_ == tail_) return;
  while (next_ != tail_ && connection_.alive() && start_next()) {
  }
  if (at(head_).parts == 0) connection_.schedule();
}

bool SendQueue::start_next() {
  if (settling_) return false;  // Its answer would seem to cover what we sent now.
  Op& op = at(next_);
  if (op.post.fence) {
    if (!passes_fence()) return false;
    op.post.fence = false;  // Its own first frames must not hold up its last.
    last_fenced_ = next_;
  }
  if (order_ && !passes_strict_order(op)) return false;
  bool started = false;
  if (op.kind <= OpKind::kActive) {
    started = start_message(op);
  } else if (op.kind == OpKind::kFlush) {
    started = ask_owner(op, Type::kFlush);
  } else {
    started = op.batch != nullptr ? start_batch(op) : start_remote(op);
  }
  if (!started) return false;
  ++next_;
  if (op.kind >= OpKind::kRead) last_awaited_ = next_;
  if (--op.parts != 0) ++running_;
  return true;
}

bool SendQueue::passes_fence() {
  if (running_ != 0 || rendezvous.count() != 0) return false;
  // On a link of frames alone, the owner carries everything out in order.
  return !unflushed_ || !connection_.link_limits().one_sided || wait_for_settle();
}

bool SendQueue::passes_strict_order(const Op& op) {
  StrictOrder& order = *order_;
  if (op.kind == OpKind::kRead) order.last_read = next_ + 1;
  if (op.kind >= OpKind::kRead || is_atomic(op.kind)) return true;
  // The owner may fetch a read's bytes late. Until they have arrived, no operation may change them,
  // or tell the peer that it may.
  if (head_ < order.last_read) return false;
  const LinkLimits& limits = connection_.link_limits();
  if (op.kind <= OpKind::kActive || !limits.one_sided || limits.ordered_writes ||
      op.size_bytes == 0 || order.last_write == next_ + 1) {
    return true;
  }
  const StrictOrder::Write write = op.batch != nullptr
                                       ? op.batch->extent()
                                       : StrictOrder::Write{op.rkey->region.id, op.offset_bytes,
                                                            op.offset_bytes + op.size_bytes};
  if (order.conflicts(write)) {
    if (running_ != 0 || (unflushed_ && !wait_for_settle())) return false;
    order.write_count = 0;
  }
  order.writes[order.write_count++] = write;
  order.last_write = next_ + 1;
  return true;
}

// Sends an internal flush and returns false. Its answer clears the flags that led here.
bool SendQueue::wait_for_settle() {
  if (!std::exchange(settling_, true)) control_frames_.send({Type::kSettle});
  return false;
}

bool SendQueue::deny(Op& op) {
  op.denied = true;
  last_denied_ = next_ + 1;
  denials_.note();
  return true;
}

bool SendQueue::on_withdrawn(Op& op) {
  if (connection_.has_feature(wire::kDenials)) return deny(op);
  // Let earlier operations finish first, with their own results.
  if (running_ == 0) connection_.fail(Errc::kAccessDenied, "the peer has withdrawn the region");
  return false;
}

bool SendQueue::on_unusable_rkey(Op& op, const CachedRkey& rkey, Errc status) {
  if (rkey.state == CachedRkey::State::kAsked) return false;
  if (rkey.state >= CachedRkey::State::kWithdrawn) return on_withdrawn(op);
  if (running_ != 0) return false;  // Let earlier operations finish first.
  connection_.fail(status, rkey.state == CachedRkey::State::kGranted
                               ? "its region does not allow an access that the descriptor did"
                               : "the region's key is wrong, or it was withdrawn");
  return false;
}

bool SendQueue::on_posted(Op& op, Posted posted) {
  if (posted == Posted::kWithdrawn) return on_withdrawn(op);
  if (posted == Posted::kPending) ++op.parts;
  return posted != Posted::kBusy;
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
    if (op.large_send == nullptr) {
      op.large_send = &rendezvous.add(op.arguments.slices, op.size_bytes, op.post, next_);
    }
    head.prefix.flags = wire::kLarge;
    head.prefix.value = op.large_send->index;
    head.offer = rendezvous.describe(*op.large_send);
    frame.head = bytes_of(head);
  }
  const SliceRange payload(op.arguments.slices, 0, payload_bytes);
  frame.payload = payload.pieces();
  frame.payload_bytes = payload_bytes;
  if (!send(op, frame)) return false;
  if (large) {
    op.large_send->sent = true;
    op.arguments.drop(connection_.argument_store());  // The offer can end first.
  }
  credit_bytes_ -= cost_bytes;
  unflushed_ = true;
  return true;
}

bool SendQueue::start_remote(Op& op) {
  if (immediates_paused_ && op.kind == OpKind::kWriteWithImmediate) return false;
  const CachedRkey& rkey = *op.rkey;
  if (const Errc status = rkey.check(op.offset_bytes, op.size_bytes, access_for(op.kind));
      status != Errc::kOk) {
    return on_unusable_rkey(op, rkey, status);
  }
  if (denials_.any() && op.kind == OpKind::kWriteWord) {
    if (head_ != next_) return false;
    if (denials_.stops_atomic_write(next_)) return deny(op);
  }
  if (is_atomic(op.kind)) return start_atomic(op);
  const wire::Range range{rkey.region.id, op.offset_bytes, op.size_bytes};
  if (op.kind == OpKind::kSync) return ask_owner(op, Type::kSync, bytes_of(range));

  const bool direct =
      rkey.direct && op.size_bytes != 0 && connection_.domain().reaches(op.arguments.slices);
  if (op.kind == OpKind::kRead && !direct) {
    if (op.size_bytes == 0) return start_empty_read(op);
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
  const std::array fields{wire::Named{op.size_bytes}, wire::Named{rkey.region.id}};
  return send(op, {bytes_of(prefix), bytes_of(fields)});
}

// Even an empty read proves that earlier writes arrived.
bool SendQueue::start_empty_read(Op& op) { return ask_owner(op, Type::kFlush, {}, wire::kForRead); }

bool SendQueue::carries_immediate(const Op& op) const {
  // A device reports the length in 31 bits, and only of the last piece of a write that it split.
  constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 30;
  return op.kind == OpKind::kWriteWithImmediate && connection_.link_limits().immediates &&
         op.size_bytes <= kMaxBytes;
}

// One-sided work must not pass what the owner has yet to do for us.
bool SendQueue::may_go_direct() {
  return owner_has_writes_ ? wait_for_settle() : atomics_at_owner_ == 0;
}

bool SendQueue::start_direct(Op& op) {
  if (!may_go_direct()) return false;
  const SliceRange local(op.arguments.slices, 0, op.kind == OpKind::kWriteWord ? 0 : op.size_bytes);
  Transfer transfer{local.pieces(), op.size_bytes, op.rkey->direct.get(), op.offset_bytes};
  if (carries_immediate(op)) transfer.immediate = static_cast<std::uint32_t>(op.value);
  return on_posted(op, connection_.with_link([&](Link& link) {
    switch (op.kind) {
      case OpKind::kRead: return link.read(next_id(), transfer);
      case OpKind::kWriteWord:
        return link.write_word(next_id(), *transfer.region, op.offset_bytes,
                               std::bit_cast<std::uint64_t>(Le64(op.value)));
      default: return link.write(next_id(), transfer);
    }
  }));
}

[[gnu::noinline]] bool SendQueue::write_frame_at_once(const Slice& source, CachedRkey& rkey,
                                                      std::uint64_t offset_bytes, Post post) {
  if (source.size_bytes > connection_.chunk_bytes(true)) return false;
  const WriteHead head{{Type::kWrite, wire::kUnfenced}, {rkey.region.id, offset_bytes}};
  const Posted posted = connection_.send_frame(
      next_id(), {bytes_of(head), {}, {&source, 1}, source.size_bytes, /*allows_look_ahead=*/true});
  if (posted == Posted::kBusy) return false;
  owner_has_writes_ = true;
  if (posted == Posted::kPending)
    at(next_).arguments.count_use(source, connection_.argument_store());
  note_started(OpKind::kWrite, post, source.size_bytes, &rkey, posted);
  return true;
}

bool SendQueue::write_in_frames(Op& op) {
  const std::uint64_t region = op.rkey->region.id;
  if (op.kind != OpKind::kWriteWord) {
    return send_write_frames(op, op.arguments.slices, {region, op.offset_bytes, op.size_bytes},
                             op.moved_bytes);
  }
  owner_has_writes_ = true;
  const WriteHead head{{Type::kWriteWord}, {region, op.offset_bytes}};
  return send(op, {bytes_of(head), bytes_of(Le64(op.value))});
}

bool SendQueue::send_write_frames(Op& op, std::span<const Slice> source, const wire::Range& target,
                                  std::uint64_t& sent_bytes) {
  owner_has_writes_ = true;
  const bool unfenced = !order_ && last_fenced_ != next_;
  WriteHead head{{Type::kWrite, unfenced ? wire::kUnfenced : std::uint8_t{0}}, {target.region, 0}};
  while (sent_bytes < target.size_bytes) {
    const std::size_t size_bytes =
        std::min(target.size_bytes - sent_bytes, connection_.chunk_bytes(true));
    const SliceRange chunk(source, sent_bytes, size_bytes);
    head.target.offset_bytes = target.offset_bytes + sent_bytes;
    if (!send(op, {bytes_of(head), {}, chunk.pieces(), size_bytes, unfenced})) return false;
    sent_bytes += size_bytes;
  }
  return true;
}

}  // namespace farblock::fabric::detail
