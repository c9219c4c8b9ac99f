#include "fabric/providers/tcp/receiver.h"

#include <algorithm>
#include <cstring>

#include "fabric/auth/psk_authenticator.h"
#include "os/error.h"

namespace farblock::fabric::tcp {
namespace {

constexpr std::size_t kBytesPerPoll = 1 * kMiB;
constexpr int kReadsPerPoll = 16;

// A batch of short payloads is worth a system call of its own from this size.
constexpr std::size_t kBulkBatchBytes = 56 * kKiB;
// After a bulk payload or batch, little more than the next heads is read ahead. This holds the
// heads of a packet that is full of 4 KiB block reads.
constexpr std::size_t kBulkReadAheadBytes = 1 * kKiB;
constexpr unsigned kBulkTransfers = 4;

// How a TLS client starts.
constexpr std::string_view kTlsRecordStart = "\x16\x03";
// How an NVMe/TCP host starts.
constexpr std::string_view kNvmeRequestStart("\0\0\x80\0\x80\0\0\0", 8);

}  // namespace

Error foreign_greeting(std::string_view text) {
  if (text.starts_with(kNvmeRequestStart)) {
    return {Errc::kProtocol,
            "the peer is an NVMe/TCP host; give it the port of an nvme+tcp:// listener"};
  }
  const bool ours = text.starts_with(kGreeting.substr(0, kGreeting.find('/') + 1));
  return make_error(Errc::kProtocol, "the peer speaks another protocol{}: it began with '{}'; {}",
                    ours ? " version" : "", printable(text.substr(0, text.find('\r')), 32),
                    ours ? "upgrade the older side" : "check the address and the port");
}

bool Receiver::receive(net::Stream& stream) {
  std::size_t total_bytes = 0;
  for (int reads = 0; reads < kReadsPerPoll && total_bytes < kBytesPerPoll && !error_; ++reads) {
    ReadPlan plan;
    plan_read(plan);
    const net::IoResult io = stream.receive(std::span(plan.iovecs).first(plan.count));
    if (io.error != 0) error_ = net::stream_error(io.error);
    if (io.size_bytes == 0) break;
    total_bytes += io.size_bytes;
    consume(plan, io.size_bytes);
    // A plain socket has been emptied. TLS stops at the end of what one system call brought.
    if (io.size_bytes < plan.size_bytes && (!stream.is_secure() || payload_.empty())) break;
  }
  return total_bytes != 0;
}

void Receiver::plan_read(ReadPlan& plan) {
  bool bulk = bulk_transfers_ != 0;
  const std::size_t lead = payload_.empty() ? kept_bytes_ : 0;
  if (!payload_.empty()) plan.add(payload_.subspan(filled_bytes_));
  // A batch has heads left only while one of its payloads is being filled.
  for (Bytes heads = batch_; !heads.empty();) {
    const auto prefix = take<FramePrefix>(heads);
    if (!prefix || prefix->head_bytes > heads.size()) break;  // take_frame() will report it.
    const auto destination =
        plan.count < kMaxPlacedPayloads
            ? events_.look_ahead(heads.first(prefix->head_bytes), prefix->payload_bytes)
            : std::nullopt;
    if (!destination) {
      bulk = prefix->payload_bytes >= kBulkPayloadBytes;
      break;
    }
    if (!destination->empty()) plan.add(*destination);
    heads = heads.subspan(prefix->head_bytes);
  }
  plan.add({buffer_ + lead, bulk ? kBulkReadAheadBytes : kSharedBufferBytes - lead});
}

void Receiver::consume(const ReadPlan& plan, std::size_t size_bytes) {
  if (payload_.empty()) {
    std::memcpy(buffer_, kept_.data(), kept_bytes_);
    return parse({buffer_, kept_bytes_ + size_bytes});
  }
  const std::size_t payloads = plan.count - 1;
  for (std::size_t i = 0; i < payloads && !error_; ++i) {
    const std::size_t placed = std::min(size_bytes, plan.iovecs[i].iov_len);
    size_bytes -= placed;
    fill_payload(placed);
    if (!payload_.empty()) return;
    // With no bytes, this delivers the frames up to the next payload, and starts that one.
    parse({buffer_, i + 1 == payloads ? size_bytes : 0});
  }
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
  note_payload(payload_bytes);
  if (arrived.size() == payload_bytes && payload_bytes <= kFramePayloadBytes) {
    events_.on_frame(head, arrived);
    return true;
  }
  start_payload(head, payload_bytes, arrived);
  return !error_ && payload_.empty();
}

void Receiver::note_payload(std::size_t size_bytes) {
  transfer_bytes_ += size_bytes;
  const bool bulk = size_bytes >= kBulkPayloadBytes || transfer_bytes_ >= kBulkBatchBytes;
  if (bulk) bulk_transfers_ = kBulkTransfers;
  if (!batch_.empty()) return;
  transfer_bytes_ = 0;
  if (!bulk && bulk_transfers_ != 0) --bulk_transfers_;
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
