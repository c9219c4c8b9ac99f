#include "target/nvmf/tcp/receiver.h"

#include "os/error.h"

namespace farblock::target::nvmf::tcp {

using nvme::tcp::PduLayout;
using nvme::tcp::PduType;

namespace {

// From this size, data is worth a system call of its own, which receives it in place.
constexpr std::size_t kBulkDataBytes = 32 * kKiB;
// After such data, little more than the next headers is read ahead.
constexpr std::size_t kBulkReadAheadBytes = 1 * kKiB;
constexpr unsigned kBulkPdus = 4;

template <typename Header>
Header header_at(Bytes bytes) {
  Header header;
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof(header));
  return header;
}

}  // namespace

Receiver::ReadPlan Receiver::plan_read() const {
  ReadPlan plan;
  if (!unfilled_.empty()) plan.iovecs[plan.count++] = {unfilled_.data(), unfilled_.size()};
  const std::size_t ahead_bytes = bulk_pdus_ != 0 && (kept_bytes_ < kBulkReadAheadBytes)
                                      ? kBulkReadAheadBytes
                                      : kSharedBufferBytes - kept_bytes_;
  plan.iovecs[plan.count++] = {buffer_ + kept_bytes_, ahead_bytes};
  plan.size_bytes = unfilled_.size() + ahead_bytes;
  return plan;
}

void Receiver::consume(std::size_t size_bytes) {
  if (!unfilled_.empty()) {
    const std::size_t placed_bytes = std::min(size_bytes, unfilled_.size());
    count_data(placed_bytes);
    if (!unfilled_.empty()) return;
    size_bytes -= placed_bytes;
  }
  if (kept_bytes_ != 0) std::memcpy(buffer_, kept_.data(), kept_bytes_);
  Bytes bytes(buffer_, kept_bytes_ + size_bytes);
  while (!stopped_ && (in_data_pdu_ ? take_data_digest(bytes) : take_pdu(bytes))) {
  }
  kept_bytes_ = stopped_ ? 0 : bytes.size();
  FARBLOCK_ASSERT(kept_bytes_ <= kept_.size());
  if (kept_bytes_ != 0) std::memcpy(kept_.data(), bytes.data(), kept_bytes_);
}

// Each take function returns false if more bytes are needed first.
bool Receiver::take_pdu(Bytes& bytes) {
  const auto layout = nvme::tcp::parse_head(bytes, format_);
  if (!layout) return fail(layout.error(), bytes);
  if (layout->head_bytes == 0) return false;
  if (layout->type == PduType::kCommand) [[likely]] {
    return take_capsule(bytes, *layout);
  }
  if (layout->type == PduType::kHostData) return take_data_head(bytes, *layout);
  if (layout->type == PduType::kHostTermination) {
    stop();
    events_.on_terminated(header_at<nvme::tcp::TerminationPdu>(bytes));
    return false;
  }
  const auto format = nvme::tcp::negotiate(header_at<nvme::tcp::InitPdu>(bytes));
  if (!format) return fail(format.error(), bytes);
  format_ = *format;
  bytes = bytes.subspan(layout->head_bytes);
  events_.on_initialized(*format);
  return true;
}

bool Receiver::take_capsule(Bytes& bytes, const PduLayout& layout) {
  const auto pdu = header_at<nvme::tcp::CommandPdu>(bytes);
  if (bytes.size() < pdu.common.pdu_bytes) return false;
  const Bytes data = bytes.subspan(layout.head_bytes, layout.data_bytes);
  const std::size_t data_end = layout.head_bytes + layout.data_bytes;
  const bool intact = data_end == pdu.common.pdu_bytes ||
                      header_at<Le32>(bytes.subspan(data_end)) == nvme::tcp::digest_of(data);
  bytes = bytes.subspan(pdu.common.pdu_bytes);
  if (bulk_pdus_ != 0 && pdu.command.sgl.length_bytes() < kBulkDataBytes) --bulk_pdus_;
  events_.on_capsule(pdu.command, data, intact);
  return true;
}

bool Receiver::take_data_head(Bytes& bytes, const PduLayout& layout) {
  data_pdu_ = header_at<nvme::tcp::DataPdu>(bytes);
  const auto destination = events_.place_data(data_pdu_, layout.data_bytes);
  if (!destination) return fail(destination.error(), bytes);
  if (layout.data_bytes >= kBulkDataBytes) {
    bulk_pdus_ = kBulkPdus;
  } else if (bulk_pdus_ != 0) {
    --bulk_pdus_;
  }
  in_data_pdu_ = true;
  unfilled_ = {*destination, layout.data_bytes};
  digest_ = 0;
  bytes = bytes.subspan(layout.head_bytes);
  const std::size_t arrived_bytes = std::min(bytes.size(), unfilled_.size());
  std::memcpy(unfilled_.data(), bytes.data(), arrived_bytes);
  bytes = bytes.subspan(arrived_bytes);
  count_data(arrived_bytes);
  return unfilled_.empty();
}

// The digest grows with each read, while that read's bytes are in the processor's cache.
void Receiver::count_data(std::size_t size_bytes) {
  if (format_ && format_->has_data_digest()) {
    digest_ = nvme::tcp::digest_of(unfilled_.first(size_bytes), digest_);
  }
  unfilled_ = unfilled_.subspan(size_bytes);
}

bool Receiver::take_data_digest(Bytes& bytes) {
  const auto sent = format_ && format_->has_data_digest() ? take<Le32>(bytes) : Le32(digest_);
  if (!sent) return false;
  in_data_pdu_ = false;
  events_.on_data(data_pdu_, *sent == digest_);
  return true;
}

bool Receiver::fail(const nvme::tcp::Fault& fault, Bytes pdu) {
  const std::size_t header_bytes = std::max<std::size_t>(
      header_at<nvme::tcp::CommonHeader>(pdu).header_bytes, sizeof(nvme::tcp::CommonHeader));
  stop();
  events_.on_fault(fault, pdu.first(std::min(pdu.size(), header_bytes)));
  return false;
}

}  // namespace farblock::target::nvmf::tcp
