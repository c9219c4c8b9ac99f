#include "fabric/providers/tcp/receiver.h"

#include <algorithm>
#include <cstring>

#include "fabric/auth/psk_authenticator.h"
#include "os/error.h"

namespace farblock::fabric::tcp {
namespace {

constexpr std::size_t kBytesPerPoll = 1 * kMiB;
constexpr int kReadsPerPoll = 16;

// From this size a payload is worth a system call of its own, which saves copying it. So after one,
// little more than the next head is read ahead.
constexpr std::size_t kBulkPayloadBytes = 32 * kKiB;
constexpr std::size_t kBulkReadAheadBytes = 1 * kKiB;
constexpr unsigned kBulkFrames = 4;

// How a TLS client starts.
constexpr std::string_view kTlsRecordStart = "\x16\x03";

}  // namespace

Error foreign_greeting(std::string_view text) {
  const bool ours = text.starts_with(kGreeting.substr(0, kGreeting.find('/') + 1));
  return make_error(Errc::kProtocol, "the peer speaks another protocol{}: it began with '{}'; {}",
                    ours ? " version" : "", printable(text.substr(0, text.find('\r')), 32),
                    ours ? "upgrade the older side" : "check the address and the port");
}

bool Receiver::receive(Stream& stream) {
  std::size_t total_bytes = 0;
  for (int reads = 0; reads < kReadsPerPoll && total_bytes < kBytesPerPoll && !error_; ++reads) {
    const std::size_t missing = payload_.size() - filled_bytes_;
    const std::size_t lead = missing == 0 ? kept_bytes_ : 0;
    const std::size_t ahead = bulk_frames_ != 0 ? kBulkReadAheadBytes : kSharedBufferBytes - lead;
    std::array<iovec, 2> iovecs{
        {{payload_.data() + filled_bytes_, missing}, {buffer_ + lead, ahead}}};
    const IoResult io = stream.receive(std::span(iovecs).subspan(missing == 0 ? 1 : 0));
    if (io.error != 0) error_ = stream_error(io.error);
    if (io.size_bytes == 0) break;
    total_bytes += io.size_bytes;
    consume(io.size_bytes);
    // A plain socket has been emptied. TLS stops at the end of what one system call brought.
    if (io.size_bytes < missing + ahead && (!stream.is_secure() || payload_.empty())) break;
  }
  return total_bytes != 0;
}

void Receiver::consume(std::size_t size_bytes) {
  if (payload_.empty()) {
    std::memcpy(buffer_, kept_.data(), kept_bytes_);
    return parse({buffer_, kept_bytes_ + size_bytes});
  }
  const std::size_t placed = std::min(size_bytes, payload_.size() - filled_bytes_);
  fill_payload(placed);
  if (payload_.empty()) parse({buffer_, size_bytes - placed});
}

void Receiver::parse(Bytes bytes) {
  if (greeted_ || take_greeting(bytes)) {
    while (take_frame(bytes)) {
    }
  }
  if (error_ || !payload_.empty()) return;
  kept_bytes_ = bytes.size();
  std::memcpy(kept_.data(), bytes.data(), bytes.size());
}

bool Receiver::take_greeting(Bytes& bytes) {
  const std::string_view text = text_of(bytes);
  if (text.starts_with(kGreeting)) {
    bytes = bytes.subspan(kGreeting.size());
    greeted_ = true;
  } else if (text.starts_with(kKeyNeededLine)) {
    error_ = error_at_client(Mismatch::kKeyNeeded);
  } else if (text.starts_with(kTlsRecordStart)) {
    error_ = error_at_listener(Mismatch::kKeyUnwanted);
  } else if (!kGreeting.starts_with(text) && !kKeyNeededLine.starts_with(text) &&
             !kTlsRecordStart.starts_with(text)) {
    error_ = foreign_greeting(text);
  }
  return greeted_;
}

// Returns false if more bytes are needed first.
bool Receiver::take_frame(Bytes& bytes) {
  const bool in_batch = !batch_.empty();
  const auto cut_short = [&] {
    if (in_batch) error_ = Error{Errc::kProtocol, "the peer sent a train that ends inside a head"};
    return false;
  };
  Bytes rest = in_batch ? batch_ : bytes;
  const auto prefix = take<FramePrefix>(rest);
  if (!prefix) return cut_short();
  const std::size_t head_bytes = prefix->head_bytes;
  const std::size_t payload_bytes = prefix->payload_bytes;
  if (head_bytes == kBatchMarker && !in_batch && payload_bytes <= kMaxBatchHeadBytes) {
    return take_batch(bytes, rest, payload_bytes);
  }
  if (head_bytes > kMaxFrameHeadBytes || payload_bytes > kPlacedPayloadBytes) {
    error_ =
        make_error(Errc::kProtocol, "the peer sent a frame of {} + {} bytes, which is too large",
                   head_bytes, payload_bytes);
    return false;
  }
  if (rest.size() < head_bytes) return cut_short();
  const Bytes head = rest.first(head_bytes);
  (in_batch ? batch_ : bytes) = rest.subspan(head_bytes);
  const Bytes arrived = bytes.first(std::min(payload_bytes, bytes.size()));
  bytes = bytes.subspan(arrived.size());
  if (payload_bytes >= kBulkPayloadBytes) {
    bulk_frames_ = kBulkFrames;
  } else if (bulk_frames_ != 0) {
    --bulk_frames_;
  }
  if (arrived.size() == payload_bytes && payload_bytes <= kFramePayloadBytes) {
    events_.on_frame(head, arrived);
    return true;
  }
  start_payload(head, payload_bytes, arrived);
  return !error_ && payload_.empty();
}

bool Receiver::take_batch(Bytes& bytes, Bytes rest, std::size_t heads_bytes) {
  if (rest.size() < heads_bytes) return false;
  std::memcpy(batch_heads_.data(), rest.data(), heads_bytes);
  batch_ = {batch_heads_.data(), heads_bytes};
  bytes = rest.subspan(heads_bytes);
  return true;
}

void Receiver::start_payload(Bytes head, std::size_t payload_bytes, Bytes arrived) {
  std::byte* destination = events_.payload_destination(head, payload_bytes);
  if (destination == nullptr && payload_bytes > kFramePayloadBytes) {
    error_ = make_error(Errc::kProtocol, "the peer sent {} bytes that have no place to go",
                        payload_bytes);
    return;
  }
  if (destination == nullptr && !spare_.acquire()) {
    error_ = Error{Errc::kNoResources, "there is no memory for the peer's message"};
    return;
  }
  payload_ = {destination != nullptr ? destination : spare_.data(), payload_bytes};
  kept_bytes_ = head.size();
  std::memcpy(kept_.data(), head.data(), head.size());
  std::memcpy(payload_.data(), arrived.data(), arrived.size());
  counters_.copied_bytes += arrived.size();
  fill_payload(arrived.size());
}

void Receiver::fill_payload(std::size_t size_bytes) {
  filled_bytes_ += size_bytes;
  if (filled_bytes_ < payload_.size()) return;
  filled_bytes_ = 0;
  events_.on_frame({kept_.data(), kept_bytes_}, std::exchange(payload_, {}));
  spare_.release();
}

}  // namespace farblock::fabric::tcp
