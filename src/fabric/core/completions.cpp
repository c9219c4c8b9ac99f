// The end of the SendQueue's operations: the owner's answers, and the completions.
#include <bit>

#include "fabric/core/send_queue.h"

namespace farblock::fabric::detail {

using wire::Type;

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
  if (names_range(token)) {
    const std::span<std::byte> rest = awaited_range(token).rest;
    return !rest.empty() && payload_bytes <= rest.size() ? rest.data() : nullptr;
  }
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
      immediates_paused_ = paused_ && (prefix.flags & wire::kImmediatesToo) != 0;
      update_fast_path();
      resume();
      return true;
    case Type::kDenied:
      if (names_range(prefix.value)) return on_range_answer(prefix, payload);
      op = awaiting(prefix.value);
      if (op == nullptr || !connection_.has_feature(wire::kDenials)) return false;
      if (is_atomic(op->kind)) --atomics_at_owner_;
      if (op->kind >= OpKind::kFlush) denials_.owner_dropped_write = false;
      deny(*op);
      break;
    case Type::kReadData:
      if (names_range(prefix.value)) return on_range_answer(prefix, payload);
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
  if (op.batch != nullptr) release_batch(op);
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
    const Op& op = at(sequence);
    if (op.parts == 0) continue;
    if (op.batch != nullptr ? op.batch->is_abandoned() : op.arguments.is_abandoned()) return true;
  }
  return rendezvous.uses_abandoned_memory();
}

Duration SendQueue::stalled_for(TimePoint now) {
  if (!empty()) {
    const Op& op = at(head_);
    return progress_.since(
        head_ ^ std::rotl(op.moved_bytes, 24) ^ std::rotl(std::uint64_t{op.parts}, 8), now);
  }
  progress_ = {};
  return {};
}

}  // namespace farblock::fabric::detail
