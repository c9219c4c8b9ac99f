#include "tools/perf/soak_connection.h"

#include "os/error.h"

namespace farblock::tools {
namespace {

// The tag of a header, which also marks the context of its receive. The tag of data is its slot.
constexpr std::uint64_t kHeaderTag = std::uint64_t{1} << 32;
constexpr std::size_t kWordBytes = 8;

/// Calls `visit(bytes, word, length, offset)` for each word of the data that `seed` stands for,
/// while it returns true. Only the last slice may end in part of a word.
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
  std::uint64_t wrong = SoakHeader::kNoWrongByte;
  const auto compare = [&](std::byte* bytes, Le64 word, std::size_t length, std::uint64_t offset) {
    if (std::memcmp(bytes, &word, length) == 0) return true;
    wrong = offset + (std::mismatch(bytes, bytes + length, bytes_of(word).begin()).first - bytes);
    return false;
  };
  for_each_word(slices, seed, compare);
  return wrong;
}

}  // namespace

SoakConnection::SoakConnection(const PerfParams& params, fabric::Region region, bool is_client)
    : params_(params),
      region_(std::move(region)),
      is_client_(is_client),
      slots_(params.window),
      header_buffers_(params.operation == PerfOperation::kTagged ? params.window.get() : 0) {}

// The chunks lie in memory from last to first, so that a provider cannot merge two of them.
SoakConnection::Chunks SoakConnection::chunks_of(const SoakHeader& header, bool outgoing) const {
  Chunks chunks;
  const bool leaves_client = outgoing == is_client_;
  if (leaves_client == (header.is_read != 0)) return chunks;
  const std::size_t min_chunk = (header.size_bytes + fabric::kMaxSlices - 1) / fabric::kMaxSlices;
  const std::size_t chunk =
      round_up(std::max<std::size_t>(params_.chunk_bytes, min_chunk), kWordBytes);
  std::size_t end = (2 * std::size_t{header.slot} + (outgoing ? 2 : 1)) * buffer_bytes(params_);
  for (std::size_t left = header.size_bytes; left > 0;) {
    const std::size_t length = std::min(left, chunk);
    end -= length;
    left -= length;
    chunks.slices[chunks.count++] = region_.slice(end, length);
  }
  return chunks;
}

void SoakConnection::on_connected(fabric::Endpoint& endpoint) {
  endpoint_ = &endpoint;
  std::fill(slots_.begin(), slots_.end(), Slot{});
  for (std::size_t index = 0; index < header_buffers_.size(); ++index) post_header_receive(index);
}

void SoakConnection::post_header_receive(std::uint64_t index) {
  const fabric::Slice buffer(&header_buffers_[index], sizeof(SoakHeader));
  check(endpoint_->receive_tagged(kHeaderTag, UINT64_MAX, buffer, kHeaderTag | index));
}

void SoakConnection::send(const SoakHeader& header) {
  Slot& slot = slots_[header.slot];
  slot.sent = header;
  const Chunks data = chunks_of(header, true);
  fill(data.list(), header.seed);
  const fabric::Post how{.context = header.slot};
  ++slot.sends;
  if (header_buffers_.empty())
    return check(endpoint_->send_active(bytes_of(header), data.list(), how));
  check(endpoint_->send_tagged(kHeaderTag, fabric::Slice(&slot.sent, sizeof(SoakHeader)), how));
  if (data.count == 0) return;
  ++slot.sends;
  check(endpoint_->send_tagged(header.slot, data.list(), how));
}

void SoakConnection::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  Bytes bytes = message.header();
  const auto header = take<SoakHeader>(bytes);
  if (!header) return abort_for_violation("a note is cut short");
  receive_header(*header, &message);
}

void SoakConnection::receive_header(const SoakHeader& header, fabric::Message* message) {
  if (header.slot >= slots_.size() || header.size_bytes > params_.size_bytes) {
    return abort_for_violation("a note is out of range");
  }
  Slot& slot = slots_[header.slot];
  if (slot.receiving || slot.arrived) return abort_for_violation("a note came out of turn");
  slot.received = header;
  const Chunks data = chunks_of(header, false);
  if (data.count == 0) {
    slot.arrived = true;
    return deliver(slot);
  }
  slot.receiving = true;
  check(message != nullptr
            ? message->accept(data.list(), header.slot)
            : endpoint_->receive_tagged(header.slot, UINT64_MAX, data.list(), header.slot));
}

void SoakConnection::on_completion(fabric::Endpoint& /*endpoint*/,
                                   const fabric::Completion& completion) {
  if (completion.status == Errc::kTruncated) return abort_for_violation("a message is too long");
  if (completion.status != Errc::kOk) return;
  if (completion.context >= kHeaderTag) {
    const std::uint64_t index = completion.context - kHeaderTag;
    const SoakHeader header = header_buffers_[index];
    if (completion.size_bytes != sizeof(header)) return abort_for_violation("a note is cut short");
    post_header_receive(index);
    return receive_header(header, nullptr);
  }
  Slot& slot = slots_[completion.context];
  if (completion.operation == fabric::Operation::kSend) {
    --slot.sends;
  } else {
    SoakHeader& header = slot.received;
    const std::uint64_t wrong = first_wrong_byte(chunks_of(header, false).list(), header.seed);
    const bool whole = completion.size_bytes == header.size_bytes;
    header.wrong_byte = whole ? wrong : std::min<std::uint64_t>(wrong, completion.size_bytes);
    slot.receiving = false;
    slot.arrived = true;
  }
  deliver(slot);
}

void SoakConnection::deliver(Slot& slot) {
  if (!slot.arrived || slot.sends > 0) return;
  slot.arrived = false;
  on_header(slot.received);
}

void SoakConnection::check(Errc posted) {
  // A connection that is ending reports its own cause.
  if (posted != Errc::kOk && posted != Errc::kDisconnected) abort_for_violation(describe(posted));
}

void SoakConnection::abort_for_violation(std::string_view why) {
  on_violation(make_error(Errc::kProtocol, "the soak with {} went wrong: {}",
                          endpoint_->peer_address(), why));
  endpoint_->abort();
}

}  // namespace farblock::tools
