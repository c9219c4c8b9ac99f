#include "target/nvmf/tcp/sender.h"

#include "os/memory/cache.h"

namespace farblock::target::nvmf::tcp {
namespace {

// Up to this size a copy costs less than two more iovecs.
constexpr std::size_t kCopiedDataBytes = 1 * kKiB;
// Below this size, the extra system calls of splicing cost more than the kernel's copy.
constexpr std::size_t kMinSplicedBytes = 56 * kKiB;
// One of the kernel's packets holds a little less than 64 KiB.
constexpr std::size_t kPacketBytes = 63 * kKiB;
// Data that is copied is cut into PDUs of this size, which stay in the processor's cache.
constexpr std::size_t kCopiedPduBytes = 248 * kKiB;
// A data PDU's head and digest, and the response.
constexpr std::size_t kDataOverheadBytes = 2 * nvme::tcp::kMaxEncodedBytes;
static_assert(kCopiedPduBytes + kDataOverheadBytes <= SendBuffer::kMaxReservedBytes);

// Returns the copy's digest. It works in pieces, so that memory delivers one piece while the
// processor sums up the one before.
std::uint32_t copy_with_digest(std::byte* to, Bytes from) {
  constexpr std::size_t kPieceBytes = 4 * kKiB;
  std::uint32_t digest = 0;
  while (!from.empty()) {
    const std::size_t size_bytes = std::min(from.size(), kPieceBytes);
    std::memcpy(to, from.data(), size_bytes);
    from = from.subspan(size_bytes);
    if (from.size() >= kPieceBytes) os::prefetch_range(from.data(), kPieceBytes);
    digest = nvme::tcp::digest_of({to, size_bytes}, digest);
    to += size_bytes;
  }
  return digest;
}

std::uint8_t flags_of_last_data(bool completes) {
  return nvme::tcp::kLastData | (completes ? nvme::tcp::kSuccess : 0);
}

}  // namespace

bool Sender::send_ready_to_transfer(Le16 command_id, std::uint16_t tag,
                                    std::uint32_t length_bytes) {
  if (!has_room()) return false;
  buffer.commit(format_.encode_ready_to_transfer(buffer.tail(), command_id, tag, length_bytes));
  return true;
}

bool Sender::send_data(Request& read, bool completes) {
  const Bytes data = read.data();
  const bool is_staged = read.buffer != exports::StagingQuota::kNoBuffer;
  if (is_copied(data.size(), is_staged)) return send_copies(read, completes);
  end_packet_before(data.size());
  if (!buffer.reserve(kDataOverheadBytes)) return false;
  buffer.commit(format_.encode_data_header(buffer.tail(), read.id, 0, data.size(),
                                           flags_of_last_data(completes)));
  buffer.borrow(data, std::exchange(read.buffer, exports::StagingQuota::kNoBuffer),
                !is_staged && may_splice(data.size()));
  buffer.commit(format_.encode_data_digest(buffer.tail(), data));
  return true;
}

bool Sender::is_copied(std::size_t size_bytes, bool is_staged) {
  if (size_bytes <= kCopiedDataBytes || read_offset_bytes_ != 0) return true;
  if (!format_.has_data_digest()) return false;
  // A RAM volume can change between the digest and the send, so both are taken from a copy. Staged
  // data is copied if that replaces the kernel's copy, because the digest has to read it anyway.
  return !is_staged || (may_splice(size_bytes) && outbox.has_room(size_bytes + kCopiedPduBytes));
}

bool Sender::send_copies(const Request& read, bool completes) {
  const Bytes data = read.data();
  for (; read_offset_bytes_ < data.size(); read_offset_bytes_ += kCopiedPduBytes) {
    const std::size_t size_bytes = std::min(data.size() - read_offset_bytes_, kCopiedPduBytes);
    end_packet_before(size_bytes);
    if (!buffer.reserve(kDataOverheadBytes)) return false;
    std::byte* const room =
        may_splice(data.size()) ? outbox.take(read.id, size_bytes + kDataOverheadBytes) : nullptr;
    if (room != nullptr) {
      buffer.borrow({room, encode_data(room, read.id, data, read_offset_bytes_, completes)},
                    exports::StagingQuota::kNoBuffer, true);
      continue;
    }
    if (!buffer.reserve(size_bytes + kDataOverheadBytes)) return false;
    buffer.commit(encode_data(buffer.tail(), read.id, data, read_offset_bytes_, completes));
  }
  read_offset_bytes_ = 0;
  return true;
}

// Writes the whole PDU that has the part of `data` from `offset_bytes`.
std::size_t Sender::encode_data(std::byte* out, Le16 command_id, Bytes data,
                                std::size_t offset_bytes, bool completes) const {
  const std::size_t size_bytes = std::min(data.size() - offset_bytes, kCopiedPduBytes);
  const bool is_last = offset_bytes + size_bytes == data.size();
  const std::size_t start = format_.encode_data_header(out, command_id, offset_bytes, size_bytes,
                                                       is_last ? flags_of_last_data(completes) : 0);
  const Bytes part = data.subspan(offset_bytes, size_bytes);
  if (format_.has_data_digest()) {
    const Le32 digest = copy_with_digest(out + start, part);
    std::memcpy(out + start + size_bytes, &digest, sizeof(digest));
  } else {
    std::memcpy(out + start, part.data(), size_bytes);
  }
  return start + size_bytes + format_.data_digest_bytes();
}

// A long batch leaves in packets, so that the host works on one while we prepare the next.
void Sender::end_packet_before(std::size_t size_bytes) {
  const std::size_t unsent_bytes = buffer.unsent_bytes();
  if (unsent_bytes >= kPacketBytes / 2 && unsent_bytes + size_bytes > kPacketBytes &&
      !buffer.is_blocked()) {
    buffer.flush();
  }
}

// The host sees what is written to a spliced page later, so it must be trusted with this process.
bool Sender::may_splice(std::size_t size_bytes) {
  if (size_bytes < kMinSplicedBytes) return false;
  if (!may_splice_) may_splice_ = !stream_.is_secure() && stream_.peer_is_own_user_or_root();
  return may_splice_.value_or(false);
}

template <typename Encode>
void Sender::queue(std::size_t data_bytes, Encode encode) {
  std::vector<std::byte>& pdu = backlog_.emplace_back(data_bytes + nvme::tcp::kMaxEncodedBytes);
  pdu.resize(encode(pdu.data()));
  backlog_bytes_ += pdu.size();
}

void Sender::queue_init_response(const nvme::tcp::Format& format) {
  format_ = format;
  queue(0, [&](std::byte* out) { return format_.encode_init_response(out); });
}

void Sender::queue_response(const nvme::Completion& completion) {
  queue(0, [&](std::byte* out) { return format_.encode_response(out, completion); });
}

void Sender::queue_ready_to_transfer(Le16 command_id, std::uint16_t tag,
                                     std::uint32_t length_bytes) {
  queue(0, [&](std::byte* out) {
    return format_.encode_ready_to_transfer(out, command_id, tag, length_bytes);
  });
}

void Sender::queue_data(Le16 command_id, Bytes data, bool completes) {
  for (std::size_t at = 0; at < data.size(); at += kCopiedPduBytes) {
    queue(std::min(data.size() - at, kCopiedPduBytes),
          [&](std::byte* out) { return encode_data(out, command_id, data, at, completes); });
  }
}

void Sender::queue_termination(const nvme::tcp::Fault& fault, Bytes header) {
  queue(0,
        [&](std::byte* out) { return nvme::tcp::Format::encode_termination(out, fault, header); });
}

void Sender::queue_text(std::string_view text) {
  queue(text.size(), [&](std::byte* out) {
    std::memcpy(out, text.data(), text.size());
    return text.size();
  });
}

bool Sender::is_overrun() const {
  // A command has an R2T or data, and a response. Only one command's data can be very long.
  constexpr std::size_t kMaxPdus = 3 * nvme::kMaxQueueEntries;
  constexpr std::size_t kMaxBytes = nvme::kMaxTransferBytes + 1 * kMiB;
  return backlog_.size() > kMaxPdus || backlog_bytes_ > kMaxBytes;
}

void Sender::flush() {
  if (buffer.is_blocked()) buffer.flush();
  for (; !backlog_.empty() && buffer.reserve(backlog_.front().size()); backlog_.pop_front()) {
    const std::vector<std::byte>& pdu = backlog_.front();
    std::memcpy(buffer.tail(), pdu.data(), pdu.size());
    buffer.commit(pdu.size());
    backlog_bytes_ -= pdu.size();
  }
  if (!buffer.is_blocked()) buffer.flush();
}

}  // namespace farblock::target::nvmf::tcp
