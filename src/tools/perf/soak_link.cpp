// Carrying a soak's notes, and making and checking their data.
#include "tools/perf/soak_link.h"

#include "os/error.h"

namespace farblock::tools {
namespace {

// The tag of a note, and a mark in the context of its receive. The tag of data is its slot.
constexpr std::uint64_t kNote = std::uint64_t{1} << 32;
constexpr std::size_t kWordBytes = 8;

/// Calls `visit(bytes, word, length, offset)` for each word of the data that `seed` stands for,
/// while it gives true. Only the last slice may end in part of a word.
template <typename Visit>
void for_each_word(std::span<const fabric::Slice> slices, std::uint64_t seed, Visit visit) {
  constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15;
  std::uint64_t offset = 0;
  for (const fabric::Slice& slice : slices) {
    std::size_t at = 0;
    for (; at + kWordBytes <= slice.size_bytes; at += kWordBytes) {
      if (!visit(slice.data + at, Le64(seed += kStep), kWordBytes, offset + at)) return;
    }
    if (at < slice.size_bytes) {
      visit(slice.data + at, Le64(seed += kStep), slice.size_bytes - at, offset + at);
    }
    offset += slice.size_bytes;
  }
}

void fill(std::span<const fabric::Slice> slices, std::uint64_t seed) {
  for_each_word(slices, seed, [](std::byte* bytes, Le64 word, std::size_t length, std::uint64_t) {
    std::memcpy(bytes, &word, length);
    return true;
  });
}

std::uint64_t first_wrong_byte(std::span<const fabric::Slice> slices, std::uint64_t seed) {
  std::uint64_t wrong = SoakNote::kAllRight;
  for_each_word(slices, seed,
                [&](std::byte* bytes, Le64 word, std::size_t length, std::uint64_t offset) {
                  if (std::memcmp(bytes, &word, length) == 0) return true;
                  const auto differs = std::mismatch(bytes, bytes + length, bytes_of(word).begin());
                  wrong = offset + (differs.first - bytes);
                  return false;
                });
  return wrong;
}

}  // namespace

SoakLink::SoakLink(const PerfPlan& plan, fabric::Region region, bool is_client)
    : plan_(plan),
      region_(std::move(region)),
      is_client_(is_client),
      slots_(plan.window),
      inbox_(plan.operation == PerfOperation::kTagged ? plan.window.get() : 0) {}

// The chunks lie in memory from last to first, so that no two can be taken as one.
SoakLink::Chunks SoakLink::chunks_of(const SoakNote& note, bool outgoing) const {
  Chunks chunks;
  const bool leaves_client = outgoing == is_client_;
  if (leaves_client == (note.is_read != 0)) return chunks;
  const std::size_t least = (note.size_bytes + fabric::kMaxSlices - 1) / fabric::kMaxSlices;
  const std::size_t chunk = round_up(std::max<std::size_t>(plan_.chunk_bytes, least), kWordBytes);
  std::size_t end = (2 * std::size_t{note.slot} + (outgoing ? 2 : 1)) * buffer_bytes(plan_);
  for (std::size_t left = note.size_bytes; left > 0;) {
    const std::size_t length = std::min(left, chunk);
    end -= length;
    left -= length;
    chunks.slices[chunks.count++] = region_.slice(end, length);
  }
  return chunks;
}

void SoakLink::on_connected(fabric::Endpoint& endpoint) {
  endpoint_ = &endpoint;
  std::fill(slots_.begin(), slots_.end(), Slot{});
  for (std::size_t index = 0; index < inbox_.size(); ++index) expect_note(index);
}

void SoakLink::expect_note(std::uint64_t index) {
  const fabric::Slice buffer(&inbox_[index], sizeof(SoakNote));
  check(endpoint_->receive_tagged(kNote, UINT64_MAX, buffer, kNote | index));
}

void SoakLink::send(const SoakNote& note) {
  Slot& slot = slots_[note.slot];
  slot.sent = note;
  const Chunks data = chunks_of(note, true);
  fill(data.list(), note.seed);
  const fabric::Post how{.context = note.slot};
  ++slot.sends;
  if (inbox_.empty()) return check(endpoint_->send_active(bytes_of(note), data.list(), how));
  check(endpoint_->send_tagged(kNote, fabric::Slice(&slot.sent, sizeof(SoakNote)), how));
  if (data.count == 0) return;
  ++slot.sends;
  check(endpoint_->send_tagged(note.slot, data.list(), how));
}

void SoakLink::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  Bytes header = message.header();
  const auto note = take<SoakNote>(header);
  if (!note) return give_up("a note is cut short");
  take_note(*note, &message);
}

void SoakLink::take_note(const SoakNote& note, fabric::Message* message) {
  if (note.slot >= slots_.size() || note.size_bytes > plan_.size_bytes) {
    return give_up("a note is out of range");
  }
  Slot& slot = slots_[note.slot];
  if (slot.receiving || slot.arrived) return give_up("a note came out of turn");
  slot.received = note;
  const Chunks data = chunks_of(note, false);
  if (data.count == 0) {
    slot.arrived = true;
    return deliver(slot);
  }
  slot.receiving = true;
  check(message != nullptr
            ? message->accept(data.list(), note.slot)
            : endpoint_->receive_tagged(note.slot, UINT64_MAX, data.list(), note.slot));
}

void SoakLink::on_completion(fabric::Endpoint& /*endpoint*/, const fabric::Completion& completion) {
  if (completion.status == Errc::kTruncated) return give_up("a message is too long");
  if (completion.status != Errc::kOk) return;
  if (completion.context >= kNote) {
    const std::uint64_t index = completion.context - kNote;
    const SoakNote note = inbox_[index];
    if (completion.size_bytes != sizeof(note)) return give_up("a note is cut short");
    expect_note(index);
    return take_note(note, nullptr);
  }
  Slot& slot = slots_[completion.context];
  if (completion.operation == fabric::Operation::kSend) {
    --slot.sends;
  } else {
    SoakNote& note = slot.received;
    const std::uint64_t wrong = first_wrong_byte(chunks_of(note, false).list(), note.seed);
    const bool whole = completion.size_bytes == note.size_bytes;
    note.wrong_byte = whole ? wrong : std::min<std::uint64_t>(wrong, completion.size_bytes);
    slot.receiving = false;
    slot.arrived = true;
  }
  deliver(slot);
}

void SoakLink::deliver(Slot& slot) {
  if (!slot.arrived || slot.sends > 0) return;
  slot.arrived = false;
  on_note(slot.received);
}

void SoakLink::check(Errc posted) {
  // A connection that is ending reports its own cause.
  if (posted != Errc::kOk && posted != Errc::kDisconnected) give_up(describe(posted));
}

void SoakLink::give_up(std::string_view why) {
  on_violation(make_error(Errc::kProtocol, "the soak with {} went wrong: {}",
                          endpoint_->peer_address(), why));
  endpoint_->abort();
}

}  // namespace farblock::tools
