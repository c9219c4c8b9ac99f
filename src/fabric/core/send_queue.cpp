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

  const std::uint64_t sequence = tail_++;
  Op& op = at(sequence);
  op.arguments.slices = request.slices;
  op.arguments.header = request.header;
  op.post = request.post;
  op.size_bytes = size_bytes;
  op.offset_bytes = request.offset_bytes;
  op.value = request.value;
  op.expected = request.expected;
  op.moved_bytes = 0;
  op.rkey = request.region != nullptr ? &rkeys_.acquire(request.region->key) : nullptr;
  op.large_send = nullptr;
  op.parts = 1;
  op.kind = request.kind;
  op.awaits_answer = op.moved = false;

  const bool started = next_ == sequence && started_ && start_next();
  if (started) op.arguments.header = {};
  // RendezvousSends keeps the arguments of a large send that has started.
  if (op.parts != 0 && (!started || op.large_send == nullptr)) {
    op.arguments.keep(op.arguments.slices, connection_.argument_store());
  }
  if (op.parts != 0 || head_ != sequence) return Errc::kOk;
  if (op.post.silent && !denials_.any()) {
    retire(Errc::kOk);
  } else {
    connection_.schedule();
  }
  return Errc::kOk;
}

void SendQueue::resume() {
  if (!started_ || next_ == tail_) return;
  while (next_ != tail_ && connection_.alive() && start_next()) {
  }
  if (at(head_).parts == 0) connection_.schedule();
}

bool SendQueue::start_next() {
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
    started = start_remote(op);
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
      order.last_write == next_ + 1) {
    return true;
  }
  const StrictOrder::Write write{op.rkey->region.id, op.offset_bytes,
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
  const CachedRkey& rkey = *op.rkey;
  if (rkey.state == CachedRkey::State::kAsked) return false;
  if (const Errc status = rkey.check(op.offset_bytes, op.size_bytes, access_for(op.kind));
      status != Errc::kOk) {
    if (rkey.state >= CachedRkey::State::kWithdrawn) return on_withdrawn(op);
    if (running_ != 0) return false;  // Let earlier operations finish first.
    connection_.fail(status, rkey.state == CachedRkey::State::kGranted
                                 ? "its region does not allow an access that the descriptor did"
                                 : "the region's key is wrong, or it was withdrawn");
    return false;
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
  const std::array fields{wire::Named{op.size_bytes}, wire::Named{rkey.region.id}};
  return send(op, {bytes_of(prefix), bytes_of(fields)});
}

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
  WriteHead head{{Type::kWrite}, {op.rkey->region.id, op.offset_bytes}};
  owner_has_writes_ = true;
  if (op.kind == OpKind::kWriteWord) {
    head.prefix.type = Type::kWriteWord;
    return send(op, {bytes_of(head), bytes_of(Le64(op.value))});
  }
  const bool unfenced = !order_ && last_fenced_ != next_;
  if (unfenced) head.prefix.flags = wire::kUnfenced;
  while (op.moved_bytes < op.size_bytes) {
    const std::size_t size_bytes =
        std::min(op.size_bytes - op.moved_bytes, connection_.chunk_bytes(true));
    const SliceRange chunk(op.arguments.slices, op.moved_bytes, size_bytes);
    head.target.offset_bytes = op.offset_bytes + op.moved_bytes;
    if (!send(op, {bytes_of(head), {}, chunk.pieces(), size_bytes, unfenced})) return false;
    op.moved_bytes += size_bytes;
  }
  return true;
}

void SendQueue::finish_part(Op& op) {
  if (--op.parts != 0) return;
  --running_;
  connection_.schedule();
}

SendQueue::Op* SendQueue::awaiting(std::uint32_t token) {
  const std::uint64_t sequence = head_ + static_cast<std::uint32_t>(token - head_);
  return sequence < next_ && at(sequence).awaits_answer ? &at(sequence) : nullptr;
}

SendQueue::Op* SendQueue::reading(std::uint32_t token, std::size_t payload_bytes) {
  Op* op = awaiting(token);
  const bool expected = op != nullptr && op->kind == OpKind::kRead && payload_bytes != 0 &&
                        payload_bytes <= op->size_bytes - op->moved_bytes;
  return expected ? op : nullptr;
}

std::byte* SendQueue::payload_destination(std::uint32_t token, std::size_t payload_bytes) {
  const Op* op = reading(token, payload_bytes);
  if (op == nullptr || op->arguments.slices.size() != 1) return nullptr;
  return op->arguments.slices.front().data + op->moved_bytes;
}

bool SendQueue::on_frame(const wire::Prefix& prefix, Bytes payload) {
  Op* op = nullptr;
  switch (prefix.type) {
    case Type::kCredit:
      credit_bytes_ += prefix.value;
      resume();
      return true;
    case Type::kSettled:
      if (!settling_) return false;
      settling_ = unflushed_ = owner_has_writes_ = false;
      if ((prefix.flags & wire::kDroppedWrite) != 0) {
        denials_.note();
        denials_.owner_dropped_write = true;
      }
      resume();
      return true;
    case Type::kPause:
      paused_ = prefix.value != 0;
      update_fast_path();
      resume();
      return true;
    case Type::kDenied:
      op = awaiting(prefix.value);
      if (op == nullptr || !connection_.has_feature(wire::kDenials)) return false;
      if (is_atomic(op->kind)) --atomics_at_owner_;
      if (op->kind >= OpKind::kFlush) denials_.owner_dropped_write = false;
      deny(*op);
      break;
    case Type::kReadData:
      op = reading(prefix.value, payload.size());
      if (op == nullptr) return false;
      connection_.count_copy(scatter(payload, op->arguments.slices, op->moved_bytes));
      op->moved_bytes += payload.size();
      if (op->moved_bytes < op->size_bytes) return true;
      break;
    default:
      op = awaiting(prefix.value);
      if (op == nullptr || is_atomic(op->kind)) return false;
      if (op->kind == OpKind::kRead && op->size_bytes != 0) return false;
  }
  op->awaits_answer = false;
  finish_part(*op);
  return true;
}

bool SendQueue::fails_by_denial(Op& op, std::uint64_t sequence) {
  const bool denied = std::exchange(op.denied, false);
  if (op.kind <= OpKind::kActive) return false;
  if (op.kind == OpKind::kRead) return denials_.fails_read(denied, op.post.silent);
  if (is_atomic(op.kind)) return denials_.fails_atomic(denied, op.post.silent);
  if (op.kind >= OpKind::kFlush)
    return denials_.fails_flush(denied, op.post.silent, sequence, tail_);
  return denials_.fails_write(denied, op.post.silent, tail_);
}

void SendQueue::retire(Errc status) {
  static constexpr std::array kReportedAs = {
      Operation::kSend,  Operation::kSend,        Operation::kSend,        Operation::kWrite,
      Operation::kWrite, Operation::kAtomicWrite, Operation::kCompareSwap, Operation::kFetchAdd,
      Operation::kRead,  Operation::kFlush,       Operation::kFlush};
  static_assert(kReportedAs.size() == static_cast<std::size_t>(OpKind::kSync) + 1);
  Op& op = at(head_++);
  if (denials_.any() && fails_by_denial(op, head_ - 1)) {
    const bool unknown = is_atomic(op.kind) && !connection_.has_feature(wire::kAtomics);
    status = unknown ? Errc::kUnsupported : Errc::kAccessDenied;
  }
  const std::uint64_t old_value = is_atomic(op.kind) && status == Errc::kOk ? op.value : 0;
  const Completion completion{kReportedAs[static_cast<std::size_t>(op.kind)],
                              status,
                              op.post.context,
                              op.size_bytes,
                              0,
                              old_value};
  op.arguments.drop(connection_.argument_store());
  if (op.rkey != nullptr) rkeys_.release(*op.rkey);
  if (op.large_send != nullptr) {
    rendezvous.take_slot(*op.large_send, head_ - 1);
  } else if (!op.post.silent || status != Errc::kOk) {
    connection_.complete(completion);
  }
}

void SendQueue::deliver() {
  // What the handlers post meanwhile is left to the next round, so that other work gets its turn.
  const std::uint64_t end = next_;
  while (head_ < end && at(head_).parts == 0) retire(Errc::kOk);
  if (head_ < next_ && at(head_).parts == 0) connection_.schedule();
  rendezvous.deliver();
}

void SendQueue::fail_all(Errc status) {
  while (head_ != tail_) retire(status);
  rendezvous.fail_all(status);
}

bool SendQueue::uses_abandoned_memory() {
  for (std::uint64_t sequence = head_; sequence != tail_; ++sequence) {
    if (at(sequence).parts != 0 && at(sequence).arguments.is_abandoned()) return true;
  }
  return rendezvous.uses_abandoned_memory();
}

Duration SendQueue::stalled_for(TimePoint now) {
  if (!empty()) return progress_.since(head_ ^ std::rotl(at(head_).moved_bytes, 24), now);
  progress_ = {};
  return {};
}

}  // namespace farblock::fabric::detail
