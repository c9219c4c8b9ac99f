// A request's way: between the initiator's memory and the volume, and on to its response.
//
// Data takes the shortest of three paths. It moves straight to and from a RAM volume's memory; or
// the volume works on the initiator's memory, borrowed; or it passes through staging memory. On the
// last two, a file in RAM is read here and now, through its mapping.
#include <algorithm>
#include <bit>

#include "os/error.h"
#include "os/memory/bus_guard.h"
#include "os/memory/cache.h"
#include "target/native/io_queue.h"
#include "target/registry.h"
#include "volume/file/mapped_file.h"

namespace farblock::target {
namespace {

// The initiator gets to work on the first responses of a batch while we are at the rest.
// This many of 4 KiB, with their heads, fill one TCP packet of the largest size.
constexpr unsigned kStepsPerSubmit = 15;

bool has_whole_sectors(std::span<const protocol::Segment> segments) {
  constexpr std::uint32_t kSectorBytes = 512;
  return std::ranges::all_of(segments, [](const protocol::Segment& segment) {
    return segment.length_bytes % kSectorBytes == 0;
  });
}

}  // namespace

void QueueLink::activate() {
  if (!std::exchange(active_, true)) worker_.activate(*this);
}

void QueueLink::make_ready(Op& op, Stage stage) {
  op.stage = stage;
  if (!open_) return;
  ready_.push(op);
  activate();
}

bool QueueLink::advance() {
  unsigned steps = 0;
  while (!starved_.empty() && take_staging(starved_.front())) {
    seen_starved_ = false;
    begin_staged(starved_.pop());
    ++steps;
  }
  while (!ready_.empty()) {
    if (!copied_from_.empty() && steps % kStepsPerSubmit == 0) look_up_pages();
    Op& op = ready_.pop();
    prefetch_next(kPrefetchBytes);
    if (!step(op)) {
      if (open_) ready_.push_front(op);
      break;
    }
    if (++steps % kStepsPerSubmit == 0) port_.fabric->submit();
    // The disk starts on the first requests while we prepare the others.
    if (std::has_single_bit(steps)) worker_.submit_to_volumes();
  }
  if (steps != 0 || !ready_.empty()) port_.fabric->submit();
  if (steps != 0) worker_.wake(port_);
  if (draining_ && free_.size() == ops_.size() && endpoint_->finished() == endpoint_->posted()) {
    close();
  }
  return steps != 0;
}

// Those of a whole batch at once, so that the misses in the page tables overlap.
void QueueLink::look_up_pages() const {
  const Op* op = &ready_.front();
  for (unsigned left = kStepsPerSubmit; left > 0 && (op = op->behind) != nullptr; --left) {
    const std::uint64_t offset_bytes = op->wire.offset_bytes;
    if (offset_bytes < copied_from_.size()) os::prefetch_line(&copied_from_[offset_bytes]);
  }
}

void QueueLink::prefetch_next(std::size_t most_bytes) const {
  if (copied_from_.empty() || ready_.empty() || ready_.front().stage != Stage::kNew) return;
  const protocol::Request& next = ready_.front().wire;
  const std::size_t size_bytes = std::min<std::uint64_t>(next.length_bytes, most_bytes);
  if (within(next.offset_bytes, size_bytes, copied_from_.size())) {
    os::prefetch_range(copied_from_.data() + next.offset_bytes, size_bytes);
  }
}

bool QueueLink::step(Op& op) {
  switch (op.stage) {
    case Stage::kNew: return begin(op);
    case Stage::kPush:
      if (!post_transfers(op)) return false;
      prefetch_next(kPrefetchBytesAfterCopy);
      return respond(op);
    case Stage::kPull:
      if (!post_transfers(op)) return false;
      op.stage = Stage::kPulling;
      return true;
    default: return respond(op);
  }
}

bool QueueLink::begin(Op& op) {
  const bool reads = op.wire.opcode == block::Op::kRead;
  // A byte stream that breaks off would leave part of a block written, so its writes are staged.
  // So are those that could break off between two segments of one sector.
  if (ram_ != nullptr && !op.remote.empty() &&
      (reads || (one_sided_ && has_whole_sectors(op.remote)))) {
    op.local = ram_;
    op.local_offset_bytes = op.wire.offset_bytes;
    op.stage = reads ? Stage::kPush : Stage::kPull;
    return step(op);
  }
  if (op.remote.empty()) {
    start_on_volume(op);
  } else if (may_borrow_ && borrow(op)) {
    if (read_in_place(op)) return step(op);
    // The kernel would write as far as the missing page, which can be the middle of a sector.
    if (!reads && !has_all_pages(op)) {
      op.borrows = false;
      static_cast<void>(give_back(op.remote));
      op.stage = Stage::kRespond;
      return step(op);
    }
    start_on_volume(op);
  } else if (starved_.empty() && take_staging(op)) {
    if (read_in_place(op)) return step(op);
    begin_staged(op);
  } else {
    starved_.push(op);
    worker_.lender().alert();
  }
  return true;
}

bool QueueLink::borrow(Op& op) {
  const auto access =
      op.wire.opcode == block::Op::kRead ? fabric::Access::kWrite : fabric::Access::kRead;
  iovec* const pieces = op.remote.size() == 1 ? &op.only_piece : op.list.pieces;
  for (std::size_t i = 0; i < op.remote.size(); ++i) {
    const protocol::Segment& segment = op.remote[i];
    std::byte* const memory = endpoint_->borrow(regions_[segment.region].region,
                                                segment.offset_bytes, segment.length_bytes, access);
    if (memory == nullptr) {
      static_cast<void>(give_back(op.remote.first(i)));
      return false;
    }
    pieces[i] = {memory, segment.length_bytes};
  }
  op.segments = {pieces, op.remote.size()};
  op.borrows = true;
  return true;
}

// For one that borrows. If not, it has failed.
bool QueueLink::has_all_pages(Op& op) {
  for (const iovec& piece : op.segments) {
    const Bytes memory(static_cast<const std::byte*>(piece.iov_base), piece.iov_len);
    if (os::pages_present(memory, op.wire.opcode == block::Op::kRead)) continue;
    op.cause_logged = false;
    report_failure(op, fmt::format("a page of the client's memory is missing: {}",
                                   os::why_missing(memory.data())));
    op.cause_logged = true;
    op.result = Errc::kIo;
    return false;
  }
  return true;
}

Errc QueueLink::give_back(std::span<const protocol::Segment> segments) {
  Errc result = Errc::kOk;
  for (const protocol::Segment& segment : segments) {
    if (endpoint_->give_back(regions_[segment.region].region) != Errc::kOk) result = Errc::kIo;
  }
  return result;
}

bool QueueLink::take_staging(Op& op) {
  const auto room = share_->take(op.wire.length_bytes, port_.domain_index);
  if (!room) return false;
  worker_.lender().note_use();
  op.block = room->ticket;
  op.local = room->region;
  op.local_offset_bytes = room->offset_bytes;
  op.only_piece = {room->region->data() + room->offset_bytes, op.wire.length_bytes};
  op.segments = {&op.only_piece, 1};
  return true;
}

void QueueLink::drop_staging(Op& op) {
  if (op.block) share_->give_back(*std::exchange(op.block, std::nullopt));
}

bool QueueLink::is_kept_waiting() {
  return std::exchange(seen_starved_, is_starved()) && is_starved() &&
         share_->needs_reserve(starved_.front().wire.length_bytes);
}

void QueueLink::take_loan(std::unique_ptr<Pool> reserve) {
  share_->lend(std::move(reserve));
  worker_.wake(port_);
}

bool QueueLink::read_in_place(Op& op) {
  if (mapped_file_ == nullptr || op.wire.opcode != block::Op::kRead ||
      !mapped_file_->read(op.wire.offset_bytes, op.wire.length_bytes, op.segments)) {
    return false;
  }
  op.stage = Stage::kPush;
  if (std::exchange(op.borrows, false)) {
    if (os::any_damage()) has_all_pages(op);
    if (const Errc status = give_back(op.remote); op.result == Errc::kOk) op.result = status;
    op.stage = Stage::kRespond;
    prefetch_next(kPrefetchBytesAfterCopy);
  }
  return true;
}

void QueueLink::begin_staged(Op& op) {
  if (op.wire.opcode == block::Op::kRead) return start_on_volume(op);
  make_ready(op, Stage::kPull);
}

void QueueLink::start_on_volume(Op& op) {
  const bool flushes = op.wire.opcode == block::Op::kFlush;
  op.stage = Stage::kInVolume;
  op.operation = op.wire.opcode;
  op.force_unit_access = block::changes_volume(op.wire.opcode) &&
                         (op.wire.flags & protocol::Request::kForceUnitAccess) != 0;
  op.unmap = (op.wire.flags & protocol::Request::kUnmap) != 0;
  op.offset_bytes = flushes ? 0 : op.wire.offset_bytes.get();
  op.length_bytes = flushes ? 0 : op.wire.length_bytes.get();
  if (op.remote.empty()) op.segments = {};
  op.failed_syncs = admission_.volume->failed_syncs();
  worker_.start_on_volume(*admission_.volume->volume, op);
}

void QueueLink::on_volume_done(volume::Request& request) {
  Op& op = static_cast<Op&>(request);
  op.link->finish_on_volume(op);
}

void QueueLink::judge_sync(Op& op) {
  const std::uint64_t before = std::exchange(op.failed_syncs, admission_.volume->failed_syncs());
  // Another's sync may have failed and dropped the data, leaving nothing for this one to fail on.
  if (op.force_unit_access && op.result == Errc::kOk && op.failed_syncs != before) {
    op.result = Errc::kIo;
  }
  if (op.result == Errc::kOk) return;
  worker_.tell([id = admission_.volume->id](Registry& registry) { registry.on_sync_failed(id); });
}

void QueueLink::finish_on_volume(Op& op) {
  op.cause_logged = op.result != Errc::kOk;  // By the volume.
  if (std::exchange(op.borrows, false)) {
    if (op.result != Errc::kOk) has_all_pages(op);
    if (const Errc status = give_back(op.remote); op.result == Errc::kOk) op.result = status;
    worker_.wake(port_);
  }
  if (op.wire.opcode == block::Op::kFlush || op.force_unit_access) judge_sync(op);
  // Another target has shut this one out. The initiator is to replay the request, not fail it.
  if (op.result == Errc::kDisconnected && admission_.volume->volume->cluster() != nullptr) close();
  // Unless the volume has filled it, the block holds what its last user left.
  const bool pushes = op.block && op.wire.opcode == block::Op::kRead && op.result == Errc::kOk;
  if (!pushes) drop_staging(op);
  if (open_) return make_ready(op, pushes ? Stage::kPush : Stage::kRespond);
  free(op);
  retire_if_quiet();
}

bool QueueLink::accepted(Errc status) {
  if (status == Errc::kOk) return true;
  // The connection is ending already if it is kDisconnected.
  if (status != Errc::kQueueFull && status != Errc::kDisconnected) expel(describe(status));
  return false;
}

bool QueueLink::post_transfers(Op& op) {
  for (; op.posted_segments < op.remote.size(); ++op.posted_segments) {
    const protocol::Segment& segment = op.remote[op.posted_segments];
    const fabric::RemoteRegion& region = regions_[segment.region].region;
    const fabric::Slice local = op.local->slice(op.local_offset_bytes, segment.length_bytes);
    // Reads complete in order, so the last one speaks for them all.
    const fabric::Post read{.context = static_cast<std::uint64_t>(&op - ops_.data()),
                            .silent = op.posted_segments + 1 < op.remote.size()};
    if (!accepted(op.stage == Stage::kPush
                      ? endpoint_->write(local, region, segment.offset_bytes, {.silent = true})
                      : endpoint_->read(local, region, segment.offset_bytes, read))) {
      return false;
    }
    op.local_offset_bytes += segment.length_bytes;
  }
  return true;
}

bool QueueLink::respond(Op& op) {
  const protocol::Response response{op.wire.id, static_cast<std::uint16_t>(op.result), 0,
                                    op.failed_syncs};
  // Staged data is free when the send after it completes. The request's slot must be free sooner:
  // the initiator may use it again as soon as it has the response.
  const fabric::Post post{.context = op.block ? static_cast<std::uint64_t>(*op.block) : 0,
                          .silent = !op.block};
  if (!accepted(endpoint_->send_active(bytes_of(response), {}, post))) return false;
  op.block.reset();
  count(op);
  free(op);
  return true;
}

void QueueLink::count(const Op& op) {
  worker_.count_operation();
  block::LatencySampler::finish(op.arrived, tally_);
  if (op.result != Errc::kOk) [[unlikely]] {
    tally_.failed(op.result);
    return report_failure(op, describe(op.result));
  }
  tally_.succeeded(op.wire.opcode,
                   op.wire.opcode == block::Op::kFlush ? 0 : op.wire.length_bytes.get());
}

void QueueLink::on_completion(fabric::Endpoint& /*endpoint*/,
                              const fabric::Completion& completion) {
  if (completion.operation == fabric::Operation::kSend && completion.context != 0) {
    share_->give_back(Share::Ticket{completion.context});
  } else if (completion.operation == fabric::Operation::kRead && completion.status == Errc::kOk &&
             open_) {
    Op& op = ops_[completion.context];
    if (op.block) return start_on_volume(op);
    make_ready(op, Stage::kRespond);
  }
}

void QueueLink::free(Op& op) {
  if (may_change_volume(op)) tally_.end_change();
  drop_staging(op);
  for (const protocol::Segment& segment : op.remote) --regions_[segment.region].users;
  op.remote = {};
  op.posted_segments = 0;
  if (op.list.segments != nullptr) share_->lists.give_back(std::exchange(op.list, {}));
  op.cause_logged = false;
  op.stage = Stage::kFree;
  free_.push_back(&op);
}

}  // namespace farblock::target
