// Building work requests. The link's posts inline all that they call here, except the rare paths,
// which are `noinline`.
#include "fabric/providers/verbs/queues/sender.h"

#include <endian.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "fabric/providers/verbs/queues/atomic_request.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::fabric::verbs {
namespace {

/// Messages that are not inline take whole cache lines of it, and leave one for a credit update.
constexpr std::uint32_t kRingBytes = 64 * kKiB;
static_assert(kRingBytes >= 8 * kMessageBytes, "unsignalled messages must leave room for another");
static_assert(kRingBytes - 1 <= UINT16_MAX, "an Entry holds an offset into it");

constexpr std::uint32_t kBounceBytes = 256 * kKiB;
constexpr std::size_t kBouncedPieceBytes = kBounceBytes / 4;

/// A chain has this many ranges for each slot. Only transfers can use them up, and the completion
/// that they ask for makes room again.
constexpr std::size_t kRangesPerSlot = 3;

constexpr std::size_t kInlineAlignmentBytes = 8;

std::byte* append(std::byte* out, Bytes bytes) {
  if (!bytes.empty()) std::memcpy(out, bytes.data(), bytes.size());
  return out + bytes.size();
}

}  // namespace

Sender::Sender(const ProtectionDomain& pd, const SendLimits& limits, std::uint32_t link_index,
               Credits& credits, Counters& counters)
    : pd_(pd),
      limits_(limits),
      iwarp_(pd.device->is_iwarp()),
      tag_(WorkTag{WorkTag::Kind::kSend, link_index}.pack()),
      credits_(credits),
      counters_(counters),
      buffer_ring_(kRingBytes),
      bounce_ring_(kBounceBytes),
      bounced_(iwarp_ ? limits.depth : 0),
      accounting_(limits.depth, kRingBytes),
      chain_(limits.depth),
      ranges_(limits.depth * kRangesPerSlot + limits.write_slices),
      inline_data_(std::make_unique_for_overwrite<std::byte[]>(
          limits.depth * round_up(limits.inline_bytes, kInlineAlignmentBytes))),
      next_request_(chain_.data()),
      next_range_(ranges_.data()),
      last_first_range_(&ranges_[limits.depth * kRangesPerSlot - 1]),
      next_inline_(inline_data_.get()) {}

Result<> Sender::allocate_buffers() {
  // The device only reads it, but pages that are pinned read-only may be replaced when we write.
  FARBLOCK_TRY(assign(buffer_, PinnedBuffer::create(pd_, kRingBytes, IBV_ACCESS_LOCAL_WRITE)));
  if (!iwarp_) return {};
  constexpr int kBounceAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  return assign(bounce_buffer_, PinnedBuffer::create(pd_, kBounceBytes, kBounceAccess));
}

Posted Sender::send(const Frame& frame) {
  if (!takes_work() || !credits_.can_send()) return Posted::kBusy;
  std::byte* out =
      add_message(MessageKind::kFrame, frame.head.size() + frame.body.size(), frame.payload_bytes);
  if (out == nullptr) return Posted::kBusy;
  out = append(append(out, frame.head), frame.body);
  if (frame.payload_bytes > 0) copy_payload(out, frame);
  return Posted::kDone;
}

[[gnu::noinline]] void Sender::copy_payload(std::byte* out, const Frame& frame) {
  for (const Slice& slice : frame.payload) out = append(out, {slice.data, slice.size_bytes});
  counters_.copied_bytes += frame.payload_bytes;
}

Posted Sender::write_word(const Import& region, std::uint64_t offset_bytes, std::uint64_t word) {
  if (!takes_work()) return Posted::kBusy;
  std::byte* out = add_bytes(IBV_WR_RDMA_WRITE, sizeof word, kCacheLineBytes);
  if (out == nullptr) return Posted::kBusy;
  std::memcpy(out, &word, sizeof word);
  const auto& remote = static_cast<const VerbsImport&>(region);
  next_request_[-1].wr.rdma = {remote.address + offset_bytes, remote.rkey};
  ++counters_.writes;
  return Posted::kDone;
}

Posted Sender::atomic(WorkId id, const Import& region, std::uint64_t offset_bytes,
                      const Atomic& change, std::uint64_t& old_value) {
  if (!takes_work()) return Posted::kBusy;
  const auto piece = buffer_ring_.take(kCacheLineBytes, kCacheLineBytes);
  if (!piece) return Posted::kBusy;
  new (buffer_.data() + piece->offset_bytes) AtomicResult{0, &old_value};
  const auto& remote = static_cast<const VerbsImport&>(region);
  ibv_send_wr& request = begin_request(opcode_of(change));
  add_range(request, buffer_.range(piece->offset_bytes, sizeof old_value));
  set_operands(request, change, remote.address + offset_bytes, remote.rkey);
  ++counters_.writes;
  const Entry entry{.id = id,
                    .buffer_bytes = piece->held_bytes,
                    .ends_work = true,
                    .is_atomic = true,
                    .result_offset_bytes = static_cast<std::uint16_t>(piece->offset_bytes)};
  if (accounting_.add(entry, {.buffer_bytes = piece->held_bytes, .awaited = true})) signal(request);
  return Posted::kPending;
}

int Sender::ring_doorbell(ibv_qp* pair) {
  if (last_header_ != nullptr) {
    std::exchange(last_header_, nullptr)->credits = credits_.take_grant();
  } else if (credits_.update_due() && accounting_.free_slots() > 0 &&
             add_message(MessageKind::kCredits, 0, 0) != nullptr) {
    std::exchange(last_header_, nullptr)->credits = credits_.take_update();
  }
  if (next_request_ == chain_.data()) return 0;
  ibv_send_wr& last = next_request_[-1];
  last.next = nullptr;
  if (accounting_.end_chain()) signal(last);
  counters_.work_requests += next_request_ - chain_.data();
  ++counters_.doorbells;
  next_request_ = chain_.data();
  next_range_ = ranges_.data();
  next_inline_ = inline_data_.get();
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(pair, chain_.data(), &refused);
}

void Sender::complete(std::uint32_t number, LinkEvents& events) {
  accounting_.complete(number);
  while (const std::optional<Entry> entry = accounting_.retire()) {
    buffer_ring_.release(entry->buffer_bytes);
    if (entry->bounced != nullptr) copy_bounced(*entry->bounced);
    if (entry->is_atomic) {
      const auto* result =
          reinterpret_cast<const AtomicResult*>(buffer_.data() + entry->result_offset_bytes);
      *result->destination = result->old_value;
    }
    if (entry->ends_work) events.on_done(entry->id);
  }
  if (split_.active) resume_split();
}

void Sender::drop_work() {
  split_.active = false;
  for (BouncedRead& bounced : bounced_) bounced.to = nullptr;
}

[[gnu::noinline]] void Sender::copy_bounced(const BouncedRead& bounced) {
  if (bounced.to == nullptr) return;
  std::memcpy(bounced.to, bounce_buffer_.data() + bounced.from.offset_bytes, bounced.size_bytes);
  counters_.copied_bytes += bounced.size_bytes;
  bounce_ring_.release(bounced.from.held_bytes);
}

/// The last slot is kept for a credit update.
bool Sender::has_slot() const {
  return accounting_.free_slots() > 1 && next_range_ <= last_first_range_;
}

Posted Sender::start(WorkId id, const Transfer& transfer, bool is_read) {
  if (!takes_work()) return Posted::kBusy;
  if (transfer.local.size() > 1 || transfer.size_bytes > limits_.transfer_bytes ||
      transfer.immediate || (is_read && iwarp_)) [[unlikely]] {
    if (transfer.immediate && !credits_.can_send()) return Posted::kBusy;
    start_split(id, transfer, is_read);
    return Posted::kPending;
  }
  const auto& remote = static_cast<const VerbsImport&>(*transfer.region);
  const ibv_sge range = range_of(transfer.local.front());
  ibv_send_wr& request = begin_request(is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE);
  add_range(request, range);
  request.wr.rdma = {remote.address + transfer.offset_bytes, remote.rkey};
  end_transfer(request, {.id = id, .ends_work = true}, range.length, is_read);
  return Posted::kPending;
}

[[gnu::noinline]] void Sender::start_split(WorkId id, const Transfer& transfer, bool is_read) {
  const auto& remote = static_cast<const VerbsImport&>(*transfer.region);
  split_.active = true;
  split_.id = id;
  split_.is_read = is_read;
  split_.size_bytes = transfer.size_bytes;
  split_.remote_address = remote.address + transfer.offset_bytes;
  split_.rkey = remote.rkey;
  split_.immediate = transfer.immediate;
  split_.rest.start(transfer.local);
  resume_split();
}

[[gnu::noinline]] void Sender::resume_split() {
  while (!split_.rest.done()) {
    // iWARP answers a read with a write, which needs a destination that is open to the peer.
    const bool bounced =
        iwarp_ && split_.is_read &&
        !allows(VerbsRegistration::of(split_.rest.front()).access(), Access::kWrite);
    if (!has_slot()) return;
    if (!bounced) {
      add_direct_piece();
    } else if (!add_bounced_piece()) {
      return;
    }
  }
  if (split_.immediate && has_slot() && add_immediate_message()) split_.immediate.reset();
  split_.active = split_.immediate.has_value();
}

void Sender::add_direct_piece() {
  ibv_send_wr& request = begin_request(split_.is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE);
  const std::size_t size_bytes = split_.rest.next(
      split_.is_read ? limits_.read_slices : limits_.write_slices, limits_.transfer_bytes,
      [&](const Slice& slice) { add_range(request, range_of(slice)); });
  // The receiver learns the size of only the request that carries the immediate.
  if (split_.immediate && size_bytes == split_.size_bytes) {
    request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request.imm_data = htobe32(*split_.immediate);
    split_.immediate.reset();
    credits_.spend();
  }
  add_piece(request, nullptr, size_bytes);
}

bool Sender::add_bounced_piece() {
  const auto size_bytes = static_cast<std::uint32_t>(std::min<std::size_t>(
      {split_.rest.front().size_bytes, kBouncedPieceBytes, limits_.transfer_bytes}));
  const std::optional<ByteRing::Piece> piece = bounce_ring_.take(size_bytes);
  if (!piece) return false;
  BouncedRead& bounced = bounced_[accounting_.next_number() % limits_.depth];
  split_.rest.next(1, size_bytes, [&](const Slice& slice) {
    bounced = {*piece, slice.data, size_bytes};
  });
  ibv_send_wr& request = begin_request(IBV_WR_RDMA_READ);
  add_range(request, bounce_buffer_.range(piece->offset_bytes, size_bytes));
  add_piece(request, &bounced, size_bytes);
  return true;
}

void Sender::add_piece(ibv_send_wr& request, const BouncedRead* bounced, std::uint32_t size_bytes) {
  request.wr.rdma = {split_.remote_address, split_.rkey};
  split_.remote_address += size_bytes;
  end_transfer(request, {.id = split_.id, .bounced = bounced, .ends_work = split_.rest.done()},
               size_bytes, split_.is_read);
}

bool Sender::add_immediate_message() {
  const ImmediateBody body{split_.size_bytes, *split_.immediate};
  std::byte* out = add_message(MessageKind::kImmediate, sizeof body, 0);
  if (out != nullptr) append(out, bytes_of(body));
  return out != nullptr;
}

/// Returns where the rest of the message goes, or null if there is no room.
std::byte* Sender::add_message(MessageKind kind, std::size_t head_bytes,
                               std::size_t payload_bytes) {
  const bool is_update = kind == MessageKind::kCredits;
  const std::size_t size_bytes = sizeof(MessageHeader) + head_bytes + payload_bytes;
  FARBLOCK_ASSERT(size_bytes <= kMessageBytes);
  std::byte* out = add_bytes(IBV_WR_SEND, size_bytes, is_update ? 0 : kCacheLineBytes);
  if (out == nullptr) return nullptr;
  last_header_ = new (out) MessageHeader{.kind = static_cast<std::uint16_t>(kind),
                                         .head_bytes = static_cast<std::uint32_t>(head_bytes)};
  if (!is_update) credits_.spend();
  return out + sizeof(MessageHeader);
}

/// Adds a request that carries bytes of our own. Returns where they go, or null if that would leave
/// less than `spare_bytes` of the pinned buffer.
std::byte* Sender::add_bytes(ibv_wr_opcode opcode, std::uint32_t size_bytes,
                             std::uint32_t spare_bytes) {
  if (size_bytes > limits_.inline_bytes) return add_pinned_bytes(opcode, size_bytes, spare_bytes);
  std::byte* out = next_inline_;
  next_inline_ += round_up(size_bytes, kInlineAlignmentBytes);
  ibv_send_wr& request = begin_request(opcode);
  add_range(request, {reinterpret_cast<std::uintptr_t>(out), size_bytes, 0});
  request.send_flags = IBV_SEND_INLINE;
  if (accounting_.add({}, {})) signal(request);
  return out;
}

[[gnu::noinline]] std::byte* Sender::add_pinned_bytes(ibv_wr_opcode opcode,
                                                      std::uint32_t size_bytes,
                                                      std::uint32_t spare_bytes) {
  const auto piece = buffer_ring_.take(round_up(size_bytes, kCacheLineBytes), spare_bytes);
  if (!piece) return nullptr;
  ibv_send_wr& request = begin_request(opcode);
  add_range(request, buffer_.range(piece->offset_bytes, size_bytes));
  if (accounting_.add({.buffer_bytes = piece->held_bytes}, {.buffer_bytes = piece->held_bytes})) {
    signal(request);
  }
  return buffer_.data() + piece->offset_bytes;
}

ibv_send_wr& Sender::begin_request(ibv_wr_opcode opcode) {
  ibv_send_wr& request = *next_request_++;
  request.wr_id = tag_ | accounting_.next_number();
  request.next = next_request_;
  request.sg_list = next_range_;
  request.num_sge = 0;
  request.opcode = opcode;
  request.send_flags = 0;
  return request;
}

void Sender::add_range(ibv_send_wr& request, const ibv_sge& range) {
  ++request.num_sge;
  *next_range_++ = range;
}

ibv_sge Sender::range_of(const Slice& slice) const {
  return {reinterpret_cast<std::uintptr_t>(slice.data),
          static_cast<std::uint32_t>(slice.size_bytes),
          VerbsRegistration::of(slice).mr_keys(pd_).lkey};
}

void Sender::end_transfer(ibv_send_wr& request, const Entry& entry, std::uint32_t size_bytes,
                          bool is_read) {
  // Some drivers take inline data from the first range only.
  if (!is_read && size_bytes <= limits_.inline_bytes && request.num_sge == 1) {
    request.send_flags = IBV_SEND_INLINE;
  }
  ++(is_read ? counters_.reads : counters_.writes);
  // On soft-iWARP a send can complete before an earlier read has.
  const SendCost cost{.moved_bytes = size_bytes, .awaited = true, .must_signal = is_read && iwarp_};
  if (accounting_.add(entry, cost)) signal(request);
}

void Sender::signal(ibv_send_wr& request) {
  request.send_flags |= IBV_SEND_SIGNALED;
  ++counters_.signalled;
}

}  // namespace farblock::fabric::verbs
