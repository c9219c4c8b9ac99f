#include "fabric/providers/ucx/io/transfers.h"

#include <algorithm>

#include "fabric/providers/ucx/memory.h"

namespace farblock::fabric::ucx {
namespace {

// Spares UCX the search of its registration cache. Versions that ignore it find the region there.
void set_memory_handle(ucp_request_param_t& params, const Slice& local) {
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  params.memh = static_cast<const UcxRegistration*>(registration_of(local))->handle();
}

}  // namespace

Transfers::Piece& Transfers::add(const Slice& local, const Import& region,
                                 std::uint64_t offset_bytes) {
  const auto& remote = static_cast<const UcxImport&>(region);
  Piece& piece = at(added_++);
  piece.ends.reset();
  piece.local = local;
  piece.rkey = remote.rkey;
  piece.address = remote.address + offset_bytes;
  return piece;
}

void Transfers::count(std::uint64_t& kind) {
  ++kind;
  ++counters_.work_requests;
  ++counters_.doorbells;
}

Posted Transfers::write(WorkId id, const Transfer& transfer) {
  if (!has_room(transfer.local.size())) return Posted::kBusy;
  const std::uint64_t first = added_;
  std::uint64_t offset_bytes = transfer.offset_bytes;
  bool done = true;
  for (const Slice& local : transfer.local) {
    Piece& piece = add(local, *transfer.region, offset_bytes);
    endpoint_.start(piece.request, [&](ucp_request_param_t& params) {
      set_memory_handle(params, local);
      return ucp_put_nbx(endpoint_.get(), local.data, local.size_bytes, piece.address, piece.rkey,
                         &params);
    });
    count(counters_.writes);
    done &= piece.request.succeeded();
    offset_bytes += local.size_bytes;
  }
  ++written_;
  if (done) {
    added_ = first;
    return Posted::kDone;
  }
  at(added_ - 1).ends = id;
  return Posted::kPending;
}

Posted Transfers::read(WorkId id, const Transfer& transfer) {
  if (!has_room(transfer.local.size())) return Posted::kBusy;
  std::uint64_t offset_bytes = transfer.offset_bytes;
  for (const Slice& local : transfer.local) {
    Piece& piece = add(local, *transfer.region, offset_bytes);
    piece.waiting = true;
    piece.after_writes = await_writes();
    offset_bytes += local.size_bytes;
  }
  at(added_ - 1).ends = id;
  return Posted::kPending;
}

// A put of 8 bytes may be stored in parts, or twice. A swap is not.
Posted Transfers::write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                             std::uint64_t word) {
  if (await_writes() > flushed_ || !has_room(1)) return Posted::kBusy;
  Piece& piece = add({}, region, offset_bytes);
  piece.ends = id;
  piece.word = word;
  endpoint_.start(piece.request, [&](ucp_request_param_t& params) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    params.datatype = ucp_dt_make_contig(sizeof(word));
    params.reply_buffer = &piece.word;
    return ucp_atomic_op_nbx(endpoint_.get(), UCP_ATOMIC_OP_SWAP, &piece.word, 1, piece.address,
                             piece.rkey, &params);
  });
  count(counters_.writes);
  ++written_;
  return Posted::kPending;
}

void Transfers::advance_flushes() {
  // UCX reports success for a flush that its endpoint's failure has cut short.
  const auto has_finished = [&](const Flush& flush) {
    if (!flush.request.succeeded() || !endpoint_.usable()) return false;
    flushed_ = std::max(flushed_, flush.covers);
    return true;
  };
  for (Flush& flush : flushes_) {
    if (!has_finished(flush) || awaited_ <= flushing_) continue;
    flush.covers = flushing_ = written_;
    endpoint_.start(flush.request, [&](ucp_request_param_t& params) {
      return ucp_ep_flush_nbx(endpoint_.get(), &params);
    });
    has_finished(flush);
  }
}

void Transfers::start_reads() {
  for (started_ = std::max(started_, taken_); started_ < added_ && endpoint_.usable(); ++started_) {
    Piece& piece = at(started_);
    if (!piece.waiting) continue;
    if (piece.after_writes > flushed_) return;
    piece.waiting = false;
    endpoint_.start(piece.request, [&](ucp_request_param_t& params) {
      set_memory_handle(params, piece.local);
      return ucp_get_nbx(endpoint_.get(), piece.local.data, piece.local.size_bytes, piece.address,
                         piece.rkey, &params);
    });
    count(counters_.reads);
  }
}

bool Transfers::any_done() const {
  const Piece& oldest = pieces_[taken_ % pieces_.size()];
  return taken_ < added_ && !oldest.waiting && oldest.request.succeeded();
}

std::optional<WorkId> Transfers::take_done() {
  while (any_done()) {
    if (const std::optional<WorkId> id = at(taken_++).ends) return id;
  }
  return std::nullopt;
}

}  // namespace farblock::fabric::ucx
