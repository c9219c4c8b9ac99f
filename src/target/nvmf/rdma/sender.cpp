#include "target/nvmf/rdma/sender.h"

#include <algorithm>
#include <bit>

#include "os/text/units.h"

namespace farblock::target::nvmf::rdma {
namespace {

constexpr std::uint32_t kMinSends = 16;
constexpr std::uint32_t kMaxSends = 256;
constexpr std::uint32_t kResponsesBytes = kMaxSends * sizeof(nvme::Completion);

/// Enough for the data of admin commands.
constexpr std::uint32_t kRingBytes = 16 * kKiB;
/// All data of an isolated channel passes through it.
constexpr std::uint32_t kIsolatedRingBytes = 256 * kKiB;
constexpr std::uint32_t kPiecesInRing = 4;

}  // namespace

api::AcceptOptions Sender::options_for(std::uint32_t entries, bool isolated) {
  return {.sends = std::clamp(std::bit_ceil(2 * entries), kMinSends, kMaxSends),
          .receives = entries,
          .buffer_bytes = kResponsesBytes + (isolated ? kIsolatedRingBytes : kRingBytes)};
}

Sender::Sender(api::Channel& channel, const api::Accepted& accepted)
    : channel_(channel),
      mask_(accepted.sends - 1),
      signals_reads_(!accepted.reads_end_in_order),
      buffer_key_(accepted.buffer_key),
      responses_(accepted.buffer.data()),
      ring_memory_(accepted.buffer.subspan(kResponsesBytes)),
      ring_(ring_memory_.size()),
      accounting_(accepted.sends, ring_memory_.size()),
      chain_(accepted.sends),
      chain_end_(chain_.data()),
      pieces_(accepted.sends) {}

void Sender::copy(CopiedTransfer copied) {
  waiting_.push_back(std::move(copied));
  resume();
}

std::size_t Sender::waiting_bytes() const {
  std::size_t total = 0;
  for (const CopiedTransfer& copied : waiting_) total += copied.storage.size();
  return total;
}

void Sender::resume() {
  while (!waiting_.empty()) {
    CopiedTransfer& first = waiting_.front();
    while (!first.local.empty()) {
      if (!add_piece(first)) return;
    }
    if (first.completion) {
      if (accounting_.free_slots() == 0) return;
      // It is awaited, so that closing can tell whether the host has got it.
      add(response(*first.completion, first.sgl), {first.token.value, first.token.kind},
          {.awaited = true});
    }
    waiting_.erase(waiting_.begin());
  }
}

bool Sender::add_piece(CopiedTransfer& copied) {
  if (accounting_.free_slots() == 0) return false;
  const auto size_bytes = static_cast<std::uint32_t>(
      std::min(copied.local.size(), ring_memory_.size() / kPiecesInRing));
  const std::optional<net::rdma::ByteRing::Piece> place = ring_.take(size_bytes);
  if (!place) return false;
  const std::span<std::byte> part = copied.local.first(size_bytes);
  const std::span<std::byte> in_ring = ring_memory_.subspan(place->offset_bytes, size_bytes);
  copied.local = copied.local.subspan(size_bytes);
  pieces_[next_piece_++ & mask_] = {*place, copied.is_read ? part : std::span<std::byte>()};
  if (!copied.is_read) std::memcpy(in_ring.data(), part.data(), size_bytes);
  ++(copied.is_read ? counts_.reads : counts_.writes);
  counts_.copied_bytes += size_bytes;

  const Token token = copied.is_read && copied.local.empty() ? copied.token : Token{};
  const auto kind = copied.is_read ? api::Work::Kind::kRead : api::Work::Kind::kWrite;
  add(transfer(kind, in_ring, buffer_key_, copied.sgl), {token.value, token.kind, true},
      {.buffer_bytes = place->held_bytes,
       .awaited = true,
       .must_signal = copied.is_read && signals_reads_});
  copied.sgl.address = copied.sgl.address + size_bytes;
  return true;
}

void Sender::end_piece() {
  const Piece& piece = pieces_[oldest_piece_++ & mask_];
  if (!piece.destination.empty()) {
    std::memcpy(piece.destination.data(), &ring_memory_[piece.place.offset_bytes],
                piece.destination.size());
  }
  ring_.release(piece.place.held_bytes);
}

void Sender::submit() {
  if (!wants_submit()) return;
  if (accounting_.end_chain()) signal(chain_end_[-1]);
  const std::span<const api::Work> chain(chain_.data(), std::exchange(chain_end_, chain_.data()));
  counts_.work_requests += chain.size();
  ++counts_.doorbells;
  channel_.post(chain, accounting_.next_number() - static_cast<std::uint32_t>(chain.size()));
}

bool Sender::confirm_all() {
  if (accounting_.ends_unsignalled() && accounting_.free_slots() > 0) {
    // A write of no bytes needs no key, and uses none of the host's receives.
    add({.kind = api::Work::Kind::kWrite}, {}, {.must_signal = true});
  }
  submit();
  return accounting_.empty() && waiting_.empty();
}

}  // namespace farblock::target::nvmf::rdma
