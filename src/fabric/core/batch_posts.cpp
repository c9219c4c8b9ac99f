// The SendQueue's batches.
//
// A batch is one operation, of which each range is a part. Ranges that go in frames use those of
// single reads and writes, so a peer of any version serves them.
#include "fabric/core/prefetch.h"
#include "fabric/core/send_queue.h"

namespace farblock::fabric::detail {
namespace {

// The owner queues an answer for each range that it is asked for, and ends a connection that makes
// it queue too many.
constexpr std::uint32_t kMaxAwaitedRanges = 4096;

// A read's token is its sequence number. That of a batch's range is higher by kMaxDepth for each
// range up to and including it, so the two never meet.
static_assert((kMaxBatchRanges + 1) * kMaxDepth <= UINT32_MAX);

std::uint32_t token_of_range(std::uint64_t sequence, std::uint32_t range) {
  return static_cast<std::uint32_t>(sequence) + (range + 1) * kMaxDepth;
}

}  // namespace

Errc SendQueue::post_batch(OpKind kind, std::span<const BatchRange> ranges, Post post) {
  if (!connection_.takes_posts()) return Errc::kDisconnected;
  if (!has_room()) return Errc::kQueueFull;
  Batch& batch = batches_.acquire();
  if (const Errc status = batch.assign(ranges, access_for(kind), connection_.domain());
      status != Errc::kOk) {
    batches_.release(batch);
    return status;
  }
  batch.acquire_rkeys(rkeys_);

  const std::uint64_t sequence = tail_;
  Op& op = append({kind, post}, batch.size_bytes());
  op.batch = &batch;
  if (next_ == sequence && started_) start_next();
  if (op.parts != 0) batch.begin_uses(ranges, connection_.argument_store().shard);
  end_post(op, sequence);
  return Errc::kOk;
}

void SendQueue::release_batch(Op& op) {
  op.batch->release(rkeys_);
  batches_.release(*std::exchange(op.batch, nullptr));
}

bool SendQueue::start_batch(Op& op) {
  if (op.size_bytes == 0) return op.kind != OpKind::kRead || start_empty_read(op);
  Batch& batch = *op.batch;
  const Access wanted = access_for(op.kind);
  if (!batch.has_begun()) {
    for (const Batch::Run& run : batch.runs_left()) {
      const Errc status = run.rkey->check(0, run.end_bytes, wanted);
      if (status != Errc::kOk) return on_unusable_rkey(op, *run.rkey, status);
    }
    batch.begin();
  }
  for (; !op.denied && !batch.runs_left().empty(); batch.end_run()) {
    Batch::Run& run = batch.runs_left().front();
    const bool withdrawn = run.rkey->state != CachedRkey::State::kGranted;
    if (!(withdrawn ? on_withdrawn(op) : start_run(op, run))) return false;
  }
  unflushed_ = unflushed_ || op.kind != OpKind::kRead;
  return true;
}

bool SendQueue::start_run(Op& op, Batch::Run& run) {
  const bool reads = op.kind == OpKind::kRead;
  const std::span<const BatchRange> ranges = op.batch->ranges_left(run);
  Import* const direct = run.is_direct() ? run.rkey->direct.get() : nullptr;
  if (direct != nullptr && connection_.link_limits().batches) {
    return may_go_direct() && on_posted(op, connection_.with_link([&](Link& link) {
             return reads ? link.read_batch(*direct, ranges) : link.write_batch(*direct, ranges);
           }));
  }
  for (const BatchRange& range : ranges) {
    // The local region may have been withdrawn since the post.
    const bool started = direct != nullptr && connection_.domain().has_registered(range.local)
                             ? start_direct_range(op, *direct, range)
                             : start_framed_range(op, run, range);
    if (!started || op.denied) return started;
    ++run.next;
  }
  return true;
}

bool SendQueue::start_direct_range(Op& op, Import& region, const BatchRange& range) {
  if (!may_go_direct()) return false;
  const Transfer transfer{{&range.local, 1}, range.local.size_bytes, &region, range.offset_bytes};
  const Posted posted = connection_.with_link([&](Link& link) {
    return op.kind == OpKind::kRead ? link.read(next_id(), transfer)
                                    : link.write(next_id(), transfer);
  });
  if (!on_posted(op, posted)) return false;
  op.moved_bytes += transfer.size_bytes;
  return true;
}

bool SendQueue::start_framed_range(Op& op, const Batch::Run& run, const BatchRange& range) {
  Batch& batch = *op.batch;
  const wire::Range remote{run.region.id, range.offset_bytes, range.local.size_bytes};
  if (op.kind != OpKind::kRead) {
    const std::uint64_t before_bytes = batch.framed_bytes;
    if (before_bytes == 0) prefetch_for_sending(range.local);
    const bool sent = send_write_frames(op, {&range.local, 1}, remote, batch.framed_bytes);
    op.moved_bytes += batch.framed_bytes - before_bytes;
    if (sent) batch.framed_bytes = 0;
    return sent;
  }
  const wire::Prefix prefix{.type = wire::Type::kRead,
                            .flags = wire::kPlaced | wire::kLookAhead,
                            .value = token_of_range(next_, run.next)};
  if (awaited_ranges_ == kMaxAwaitedRanges || !send(op, {bytes_of(prefix), bytes_of(remote)})) {
    return false;
  }
  batch.await(run.next);
  ++awaited_ranges_;
  ++op.parts;
  return true;
}

SendQueue::AwaitedRange SendQueue::awaited_range(std::uint32_t token) {
  const auto distance = static_cast<std::uint32_t>(token - head_);
  const std::uint64_t sequence = head_ + distance % kMaxDepth;
  if (!names_range(token) || sequence >= tail_ || at(sequence).batch == nullptr) return {};
  const std::uint32_t range = distance / kMaxDepth - 1;
  return {&at(sequence), range, at(sequence).batch->awaited(range)};
}

std::optional<std::span<std::byte>> SendQueue::look_ahead(std::uint32_t token,
                                                          std::size_t payload_bytes) {
  const auto [op, range, rest] = awaited_range(token);
  // Where a part of a range belongs would depend on the frames in front of it.
  if (rest.empty() || payload_bytes != rest.size() || !op->batch->awaits_all_of(range)) {
    return std::nullopt;
  }
  return rest;
}

bool SendQueue::on_range_answer(const wire::Prefix& prefix, Bytes payload) {
  const auto [op, range, rest] = awaited_range(prefix.value);
  if (rest.empty()) return false;
  std::size_t size_bytes = payload.size();
  if (prefix.type == wire::Type::kDenied) {
    if (!connection_.has_feature(wire::kDenials)) return false;
    deny(*op);
    size_bytes = rest.size();
  } else {
    if (size_bytes == 0 || size_bytes > rest.size()) return false;
    const Slice destination(rest);
    connection_.count_copy(scatter(payload, {&destination, 1}, 0));
  }
  op->batch->note_arrival(range, size_bytes);
  op->moved_bytes += size_bytes;
  if (size_bytes < rest.size()) return true;
  if (--awaited_ranges_ == kMaxAwaitedRanges / 2) connection_.schedule();  // To ask for more.
  finish_part(*op);
  return true;
}

}  // namespace farblock::fabric::detail
