// Building work requests.
#include "fabric/verbs/sender.h"

#include <endian.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "os/error.h"
#include "os/units.h"

namespace farblock::fabric::verbs {
namespace {

/// Messages take whole cache lines of it, and leave one for a credit update.
constexpr std::uint32_t kRingBytes = 64 * kKiB;
static_assert(kRingBytes >= 8 * kMessageBytes, "unsignalled messages must leave room for another");

constexpr std::uint32_t kStagingBytes = 256 * kKiB;
constexpr std::size_t kStagedPieceBytes = kStagingBytes / 4;

/// A chain has this many ranges for each slot. Only transfers can use them up, and the completion
/// that they ask for makes room again.
constexpr std::size_t kRangesPerSlot = 3;

std::byte* append(std::byte* place, Bytes bytes) {
  return std::copy(bytes.begin(), bytes.end(), place);
}

}  // namespace

Sender::Sender(const Adapter& adapter, const SendLimits& limits, std::uint32_t seat,
               Credits& credits, Counters& counters)
    : adapter_(adapter),
      limits_(limits),
      iwarp_(adapter.device->is_iwarp()),
      seat_(seat),
      credits_(credits),
      counters_(counters),
      buffer_ring_(kRingBytes),
      staging_ring_(kStagingBytes),
      ledger_(limits.depth, kRingBytes) {
  chain_.reserve(limits.depth);
  ranges_.reserve(limits.depth * kRangesPerSlot + limits.write_slices);
}

Result<std::unique_ptr<Sender>> Sender::create(const Adapter& adapter, const SendLimits& limits,
                                               std::uint32_t seat, Credits& credits,
                                               Counters& counters) {
  auto made = std::make_unique<Sender>(adapter, limits, seat, credits, counters);
  // The device only reads it, but pages that are pinned read-only may be replaced when we write.
  Result<PinnedBuffer> buffer = PinnedBuffer::create(adapter, kRingBytes, IBV_ACCESS_LOCAL_WRITE);
  FARBLOCK_TRY(buffer);
  made->buffer_ = std::move(*buffer);
  if (made->iwarp_) {
    Result<PinnedBuffer> staging = PinnedBuffer::create(
        adapter, kStagingBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    FARBLOCK_TRY(staging);
    made->staging_ = std::move(*staging);
  }
  return made;
}

Posted Sender::send(const Frame& frame) {
  if (!takes_work() || !credits_.can_send()) return Posted::kBusy;
  std::byte* place =
      add_message(MessageKind::kFrame, frame.head.size() + frame.body.size(), frame.payload_bytes);
  if (place == nullptr) return Posted::kBusy;
  place = append(append(place, frame.head), frame.body);
  for (const Slice& slice : frame.payload) place = append(place, {slice.data, slice.size_bytes});
  counters_.copied_bytes += frame.payload_bytes;
  return Posted::kDone;
}

Posted Sender::write(WorkId id, const Transfer& transfer) { return start(id, transfer, false); }

Posted Sender::read(WorkId id, const Transfer& transfer) { return start(id, transfer, true); }

Posted Sender::write_word(const Import& region, std::uint64_t offset_bytes, std::uint64_t word) {
  if (!takes_work()) return Posted::kBusy;
  const auto piece = buffer_ring_.take(kCacheLineBytes, kCacheLineBytes);
  if (!piece) return Posted::kBusy;
  std::memcpy(buffer_.data() + piece->offset_bytes, &word, sizeof word);
  const auto& remote = static_cast<const VerbsImport&>(region);
  ibv_send_wr& request = begin_request(IBV_WR_RDMA_WRITE);
  request.wr.rdma = {remote.address + offset_bytes, remote.remote_key};
  add_range(request, buffer_.range(piece->offset_bytes, sizeof word));
  end_request(request, {.buffer = *piece}, {piece->held_bytes, sizeof word});
  ++counters_.writes;
  return Posted::kDone;
}

int Sender::ring_doorbell(ibv_qp* pair) {
  if (last_header_ != nullptr) {
    std::exchange(last_header_, nullptr)->credits = credits_.take_grant();
  } else if (credits_.update_due() && ledger_.free_slots() > 0 &&
             add_message(MessageKind::kCredits, 0, 0) != nullptr) {
    std::exchange(last_header_, nullptr)->credits = credits_.take_update();
  }
  if (chain_.empty()) return 0;
  if (ledger_.end_chain()) signal(chain_.back());
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pair, chain_.data(), &refused);
  counters_.work_requests += chain_.size();
  ++counters_.doorbells;
  chain_.clear();
  ranges_.clear();
  return error;
}

std::optional<WorkId> Sender::next_done() {
  while (const std::optional<Entry> entry = ledger_.retire()) {
    buffer_ring_.give_back(entry->buffer);
    if (const Slice& to = entry->staged_for; to.size_bytes > 0) {
      std::memcpy(to.data, staging_.data() + entry->staging.offset_bytes, to.size_bytes);
      counters_.copied_bytes += to.size_bytes;
      staging_ring_.give_back(entry->staging);
    }
    if (entry->ends) return entry->ends;
  }
  return std::nullopt;
}

/// The last slot is kept for a credit update.
bool Sender::has_slot() const {
  return ledger_.free_slots() > 1 && ranges_.size() < limits_.depth * kRangesPerSlot;
}

bool Sender::takes_work() const { return job_.rest.done() && !job_.immediate && has_slot(); }

Posted Sender::start(WorkId id, const Transfer& transfer, bool is_read) {
  if (!takes_work() || (transfer.immediate && !credits_.can_send())) return Posted::kBusy;
  const auto& remote = static_cast<const VerbsImport&>(*transfer.region);
  job_.id = id;
  job_.is_read = is_read;
  job_.size_bytes = transfer.size_bytes;
  job_.remote_address = remote.address + transfer.offset_bytes;
  job_.remote_key = remote.remote_key;
  job_.immediate = transfer.immediate;
  job_.rest.start(transfer.local);
  resume();
  return Posted::kPending;
}

void Sender::resume() {
  while (!job_.rest.done()) {
    // iWARP answers a read with a write, which needs a destination that is open to the peer.
    const bool staged = iwarp_ && job_.is_read &&
                        !allows(VerbsRegistration::of(job_.rest.front()).access(), Access::kWrite);
    if (!has_slot()) return;
    if (!staged) {
      add_direct_piece();
    } else if (!add_staged_piece()) {
      return;
    }
  }
  if (job_.immediate && has_slot() && add_immediate_message()) job_.immediate.reset();
}

void Sender::add_direct_piece() {
  ibv_send_wr& request = begin_request(job_.is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE);
  const std::size_t size_bytes =
      job_.rest.next(job_.is_read ? limits_.read_slices : limits_.write_slices,
                     limits_.transfer_bytes, [&](const Slice& slice) {
                       add_range(request, {reinterpret_cast<std::uintptr_t>(slice.data),
                                           static_cast<std::uint32_t>(slice.size_bytes),
                                           VerbsRegistration::of(slice).keys(adapter_).local});
                     });
  // The receiver learns the size of only the request that carries the immediate.
  if (job_.immediate && size_bytes == job_.size_bytes) {
    request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request.imm_data = htobe32(*job_.immediate);
    job_.immediate.reset();
    credits_.spend();
  }
  add_piece(request, {}, size_bytes);
}

bool Sender::add_staged_piece() {
  const auto size_bytes = static_cast<std::uint32_t>(std::min<std::size_t>(
      {job_.rest.front().size_bytes, kStagedPieceBytes, limits_.transfer_bytes}));
  const std::optional<ByteRing::Piece> piece = staging_ring_.take(size_bytes);
  if (!piece) return false;
  Entry entry{.staging = *piece};
  job_.rest.next(1, size_bytes, [&](const Slice& slice) { entry.staged_for = slice; });
  ibv_send_wr& request = begin_request(IBV_WR_RDMA_READ);
  add_range(request, staging_.range(piece->offset_bytes, size_bytes));
  add_piece(request, entry, size_bytes);
  return true;
}

void Sender::add_piece(ibv_send_wr& request, Entry entry, std::size_t size_bytes) {
  request.wr.rdma = {job_.remote_address, job_.remote_key};
  job_.remote_address += size_bytes;
  if (job_.rest.done()) entry.ends = job_.id;
  // On soft-iWARP a send can complete before an earlier read has.
  end_request(request, entry,
              {.moved_bytes = size_bytes, .awaited = true, .must_signal = iwarp_ && job_.is_read});
  ++(job_.is_read ? counters_.reads : counters_.writes);
}

bool Sender::add_immediate_message() {
  const ImmediateBody body{job_.size_bytes, *job_.immediate};
  std::byte* place = add_message(MessageKind::kImmediate, sizeof body, 0);
  if (place != nullptr) append(place, bytes_of(body));
  return place != nullptr;
}

/// Where the rest of the message goes; null if there is no room.
std::byte* Sender::add_message(MessageKind kind, std::size_t head_bytes,
                               std::size_t payload_bytes) {
  const bool is_update = kind == MessageKind::kCredits;
  const std::size_t size_bytes = sizeof(MessageHeader) + head_bytes + payload_bytes;
  FARBLOCK_ASSERT(size_bytes <= kMessageBytes);
  const auto piece =
      buffer_ring_.take(round_up(size_bytes, kCacheLineBytes), is_update ? 0 : kCacheLineBytes);
  if (!piece) return nullptr;
  std::byte* place = buffer_.data() + piece->offset_bytes;
  last_header_ = new (place) MessageHeader{.kind = static_cast<std::uint16_t>(kind),
                                           .head_bytes = static_cast<std::uint32_t>(head_bytes)};
  ibv_send_wr& request = begin_request(IBV_WR_SEND);
  add_range(request, buffer_.range(piece->offset_bytes, size_bytes));
  end_request(request, {.buffer = *piece}, {piece->held_bytes, size_bytes});
  if (!is_update) credits_.spend();
  return place + sizeof(MessageHeader);
}

ibv_send_wr& Sender::begin_request(ibv_wr_opcode opcode) {
  ibv_send_wr& request = chain_.emplace_back();
  if (chain_.size() > 1) chain_[chain_.size() - 2].next = &request;
  request.wr_id = WorkTag{WorkTag::Kind::kSend, seat_, ledger_.next_number()}.pack();
  request.opcode = opcode;
  request.sg_list = ranges_.data() + ranges_.size();
  return request;
}

void Sender::add_range(ibv_send_wr& request, const ibv_sge& range) {
  ranges_.push_back(range);
  ++request.num_sge;
}

void Sender::end_request(ibv_send_wr& request, const Entry& entry, const SendCost& cost) {
  // Some drivers take inline data from the first range only.
  if (request.opcode != IBV_WR_RDMA_READ && request.num_sge == 1 &&
      cost.moved_bytes <= limits_.inline_bytes) {
    request.send_flags |= IBV_SEND_INLINE;
  }
  if (ledger_.add(entry, cost)) signal(request);
}

void Sender::signal(ibv_send_wr& request) {
  request.send_flags |= IBV_SEND_SIGNALED;
  ++counters_.signalled;
}

}  // namespace farblock::fabric::verbs
