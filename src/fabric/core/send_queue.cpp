// Accepting operations, and completing them in order.
#include "fabric/core/send_queue.h"

#include <bit>

#include "fabric/core/connection.h"

namespace farblock::fabric::detail {
namespace {

constexpr std::array kReportedAs = {Operation::kSend,  Operation::kSend,  Operation::kSend,
                                    Operation::kWrite, Operation::kWrite, Operation::kAtomicWrite,
                                    Operation::kRead,  Operation::kFlush, Operation::kFlush};
static_assert(kReportedAs.size() == static_cast<std::size_t>(OpKind::kSync) + 1);

}  // namespace

void SendQueue::set_depth(std::uint32_t depth) {
  depth_ = depth;
  mask_ = std::bit_ceil(depth) - 1;
  ops_ = std::make_unique<Op[]>(mask_ + 1);
}

void SendQueue::keep_strict_order() {
  order_ = std::make_unique<StrictOrder>();
  choose_shortcuts();
}

void SendQueue::start(std::uint32_t credit_bytes) {
  started_ = true;
  choose_shortcuts();
  credit_bytes_ = credit_bytes;
  pump();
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
  if (request.kind == OpKind::kWriteWord) {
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

bool SendQueue::has_room() const { return tail_ - head_ + connection_.offers.slots() < depth_; }

Errc SendQueue::post(const OpRequest& request) {
  return connection_.takes_posts() ? enqueue(request) : Errc::kDisconnected;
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
  op.moved_bytes = 0;
  op.key = request.region != nullptr ? &connection_.keys.acquire(request.region->key) : nullptr;
  op.offered = nullptr;
  op.parts = 1;
  op.kind = request.kind;
  op.awaits_answer = op.moved = false;

  const bool started = next_ == sequence && started_ && start_next();
  if (started) op.arguments.header = {};
  // A large send that has started is its offer's to keep.
  if (op.parts != 0 && (!started || op.offered == nullptr)) {
    op.arguments.keep(connection_.argument_store());
  }
  if (op.parts != 0 || head_ != sequence) return Errc::kOk;
  if (op.post.silent && !denials_.any()) {
    retire(Errc::kOk);
  } else {
    connection_.schedule();
  }
  return Errc::kOk;
}

void SendQueue::pump() {
  if (!started_ || next_ == tail_) return;
  while (next_ != tail_ && connection_.alive() && start_next()) {
  }
  if (at(head_).parts == 0) connection_.schedule();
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
    case wire::Type::kCredit:
      credit_bytes_ += prefix.value;
      pump();
      return true;
    case wire::Type::kSettled:
      if (!settling_) return false;
      settling_ = unflushed_ = owner_has_writes_ = false;
      if ((prefix.flags & wire::kDroppedWrite) != 0) {
        denials_.note();
        denials_.owner_dropped_write = true;
      }
      pump();
      return true;
    case wire::Type::kPause:
      paused_ = prefix.value != 0;
      choose_shortcuts();
      pump();
      return true;
    case wire::Type::kDenied:
      op = awaiting(prefix.value);
      if (op == nullptr || !connection_.has_feature(wire::kDenials)) return false;
      if (op->kind != OpKind::kRead) denials_.owner_dropped_write = false;
      deny(*op);
      break;
    case wire::Type::kReadData:
      op = reading(prefix.value, payload.size());
      if (op == nullptr) return false;
      connection_.count_copy(scatter(payload, op->arguments.slices, op->moved_bytes));
      op->moved_bytes += payload.size();
      if (op->moved_bytes < op->size_bytes) return true;
      break;
    default:
      op = awaiting(prefix.value);
      if (op == nullptr || (op->kind == OpKind::kRead && op->size_bytes != 0)) return false;
  }
  op->awaits_answer = false;
  finish_part(*op);
  return true;
}

bool SendQueue::fails_by_denial(Op& op, std::uint64_t sequence) {
  const bool denied = std::exchange(op.denied, false);
  if (op.kind <= OpKind::kActive) return false;
  if (op.kind == OpKind::kRead) return denials_.fails_read(denied, op.post.silent);
  if (op.kind >= OpKind::kFlush)
    return denials_.fails_flush(denied, op.post.silent, sequence, tail_);
  return denials_.fails_write(denied, op.post.silent, tail_);
}

void SendQueue::retire(Errc status) {
  Op& op = at(head_++);
  if (denials_.any() && fails_by_denial(op, head_ - 1)) status = Errc::kAccessDenied;
  const Completion completion{kReportedAs[static_cast<std::size_t>(op.kind)], status,
                              op.post.context, op.size_bytes, 0};
  op.arguments.drop(connection_.argument_store());
  if (op.key != nullptr) connection_.keys.release(*op.key);
  if (op.offered != nullptr) {
    connection_.offers.take_slot(*op.offered, head_ - 1);
  } else if (!op.post.silent || status != Errc::kOk) {
    connection_.complete(completion);
  }
}

void SendQueue::deliver() {
  // What the handlers post meanwhile is left to the next round, so that other work gets its turn.
  const std::uint64_t end = next_;
  while (head_ < end && at(head_).parts == 0) retire(Errc::kOk);
  if (head_ < next_ && at(head_).parts == 0) connection_.schedule();
}

void SendQueue::fail_all(Errc status) {
  while (head_ != tail_) retire(status);
}

bool SendQueue::uses_abandoned_memory() {
  for (std::uint64_t sequence = head_; sequence != tail_; ++sequence) {
    if (at(sequence).parts != 0 && at(sequence).arguments.is_abandoned()) return true;
  }
  return false;
}

Duration SendQueue::stall(TimePoint now) {
  if (empty()) {
    stall_ = {};
    return {};
  }
  return stall_.since(head_ ^ std::rotl(at(head_).moved_bytes, 24), now);
}

}  // namespace farblock::fabric::detail
