// The SendQueue's compare-and-swap and fetch-and-add.
//
// An atomic takes effect in posting order. Links and owners keep it behind earlier writes, and
// later work behind it. Only reads and flushes can be late, so it waits here for those.
#include "fabric/core/send_queue.h"

namespace farblock::fabric::detail {
namespace {

constexpr std::uint64_t kWordBytes = sizeof(std::uint64_t);

OpKind kind_of(const Atomic& change) {
  return change.kind == Atomic::Kind::kFetchAdd ? OpKind::kFetchAdd : OpKind::kCompareSwap;
}

}  // namespace

// Returns the region's rkey if the link does this atomic, and nothing has to be waited for.
[[gnu::always_inline]] inline CachedRkey* SendQueue::ready_for_atomic(const RemoteRegion& region,
                                                                      std::uint64_t offset_bytes) {
  CachedRkey* const rkey = rkeys_.cached(region.key);
  if (!can_take_fast_path({}) || rkey == nullptr || !rkey->direct || !rkey->direct->takes_atomics ||
      head_ < last_awaited_ || denials_.any() || owner_has_writes_ || atomics_at_owner_ != 0 ||
      offset_bytes % kWordBytes != 0 || region.access != Access::kReadWrite ||
      !within(offset_bytes, kWordBytes, region.size_bytes) ||
      rkey->check(offset_bytes, kWordBytes, Access::kReadWrite) != Errc::kOk) {
    return nullptr;
  }
  return rkey;
}

[[gnu::flatten]] bool SendQueue::try_atomic(const Atomic& change, const RemoteRegion& region,
                                            std::uint64_t offset_bytes, std::uint64_t& old_value) {
  if (!connection_.takes_posts() || !connection_.has_feature(wire::kAtomics)) return false;
  const CachedRkey* const rkey = ready_for_atomic(region, offset_bytes);
  if (rkey == nullptr || !rkey->direct->finishes_atomics_at_post) return false;
  return Posted::kDone == connection_.with_link([&](Link& link) {
    return link.atomic(next_id(), *rkey->direct, offset_bytes, change, old_value);
  });
}

[[gnu::always_inline, gnu::flatten]] inline bool SendQueue::atomic_at_once(
    const Atomic& change, const RemoteRegion& region, std::uint64_t offset_bytes, Post post) {
  CachedRkey* const rkey = post.fence ? nullptr : ready_for_atomic(region, offset_bytes);
  if (rkey == nullptr) return false;
  const Posted posted = connection_.with_link([&](Link& link) {
    return link.atomic(next_id(), *rkey->direct, offset_bytes, change, at(next_).value);
  });
  if (posted > Posted::kPending) return false;
  const bool was_unflushed = unflushed_;
  note_started(kind_of(change), post, kWordBytes, rkey, posted);
  unflushed_ = was_unflushed;  // Once it has finished, it has taken effect.
  return true;
}

Errc SendQueue::post_atomic(const Atomic& change, const RemoteRegion& region,
                            std::uint64_t offset_bytes, Post post) {
  if (!connection_.takes_posts()) return Errc::kDisconnected;
  if (!connection_.has_feature(wire::kAtomics) && started_) return Errc::kUnsupported;
  if (atomic_at_once(change, region, offset_bytes, post)) return Errc::kOk;
  return enqueue(
      {kind_of(change), post, {}, {}, &region, offset_bytes, change.operand, change.expected});
}

bool SendQueue::start_atomic(Op& op) {
  if (!connection_.has_feature(wire::kAtomics)) {
    // It was posted before the peer's version was known.
    if (!connection_.options().end_on_any_failure) return deny(op);
    if (running_ == 0) {
      connection_.fail(Errc::kUnsupported, "its farblock is too old for atomics; upgrade it");
    }
    return false;
  }
  if (running_ != 0 && head_ < last_awaited_) return false;
  if (denials_.any()) {
    if (head_ < std::min(last_denied_, next_)) return false;
    if (denials_.stops_atomic_write(next_)) return deny(op);
  }
  const bool adds = op.kind == OpKind::kFetchAdd;
  if (Import* const direct = op.rkey->direct.get(); direct != nullptr && direct->takes_atomics) {
    if (!may_go_direct()) return false;
    const Atomic change{adds ? Atomic::Kind::kFetchAdd : Atomic::Kind::kCompareSwap, op.value,
                        op.expected};
    return on_posted(op, connection_.with_link([&](Link& link) {
      return link.atomic(next_id(), *direct, op.offset_bytes, change, op.value);
    }));
  }
  const wire::WordChange fields{op.rkey->region.id, op.offset_bytes, op.value, op.expected};
  const wire::Type type = adds ? wire::Type::kFetchAdd : wire::Type::kCompareSwap;
  if (!ask_owner(op, type, bytes_of(fields), op.post.silent ? wire::kSilent : 0)) return false;
  ++atomics_at_owner_;
  return true;
}

bool SendQueue::on_old_value(std::uint32_t token, Bytes fields) {
  Op* const op = awaiting(token);
  const auto answer = take<wire::OldValue>(fields);
  if (op == nullptr || !is_atomic(op->kind) || !answer) return false;
  op->value = answer->word;
  op->awaits_answer = false;
  --atomics_at_owner_;
  finish_part(*op);
  return true;
}

}  // namespace farblock::fabric::detail
