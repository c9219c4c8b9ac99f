// Checks the NVMe/TCP PDUs that a host sends. Every argument may be arbitrary bytes.
#pragma once

#include <optional>
#include <tl/expected.hpp>

#include "protocol/nvme/tcp_pdu.h"

namespace farblock::nvme::tcp {

template <typename T>
using Checked = tl::expected<T, Fault>;

/// Where the parts of a PDU are.
struct PduLayout {
  PduType type{};
  std::uint32_t head_bytes = 0;  ///< All that comes before the data. 0 if more of it must arrive.
  std::uint32_t data_bytes = 0;  ///< Without the data's digest.
};

/// No command PDU that parse_head() accepts is longer, and no other PDU's head.
inline constexpr std::size_t kMaxCommandPduBytes = UINT8_MAX + kMaxInCapsuleBytes + kDigestBytes;

namespace detail {

inline tl::unexpected<Fault> fault(FatalStatus status, const char* why,
                                   std::size_t information = 0) {
  return tl::unexpected(Fault{status, static_cast<std::uint32_t>(information), why});
}

inline tl::unexpected<Fault> invalid_field(std::size_t offset, const char* why) {
  return fault(FatalStatus::kInvalidHeaderField, why, offset);
}

// Returns the size that the header of such a PDU must have.
inline Checked<std::size_t> check_type(PduType type, bool initialized) {
  switch (type) {
    case PduType::kCommand:
    case PduType::kHostData:
      if (!initialized) return fault(FatalStatus::kSequenceError, "its first PDU is no ICReq");
      return type == PduType::kCommand ? sizeof(CommandPdu) : sizeof(DataPdu);
    case PduType::kInitRequest:
      if (initialized) return fault(FatalStatus::kSequenceError, "it sent a second ICReq");
      return sizeof(InitPdu);
    case PduType::kHostTermination: return sizeof(TerminationPdu);
    default: return invalid_field(offsetof(CommonHeader, type), "a PDU's type is not a host's");
  }
}

// For a command or data PDU. Its header and that header's digest end at `header_end`.
inline Checked<PduLayout> locate_data(const CommonHeader& common, std::uint32_t header_end,
                                      const Format& format) {
  if (common.pdu_bytes == header_end) return PduLayout{common.type, header_end};
  if (((common.flags ^ format.digests) & kDataDigest) != 0) {
    return invalid_field(offsetof(CommonHeader, flags), "a PDU's data digest is not as agreed");
  }
  const std::uint32_t start = common.data_offset_bytes;
  if (start < header_end || start % 4 != 0) {
    return invalid_field(offsetof(CommonHeader, data_offset_bytes), "a PDU's data is misplaced");
  }
  const std::uint32_t overhead_bytes = start + format.data_digest_bytes();
  if (common.pdu_bytes <= overhead_bytes) {
    return invalid_field(offsetof(CommonHeader, pdu_bytes), "a PDU ends before its data");
  }
  const std::uint32_t data_bytes = common.pdu_bytes - overhead_bytes;
  if (data_bytes > (common.type == PduType::kCommand ? kMaxInCapsuleBytes : kMaxTransferBytes)) {
    return fault(FatalStatus::kDataLimitExceeded, "a PDU has more data than the target allows");
  }
  return PduLayout{common.type, start, data_bytes};
}

}  // namespace detail

/// Checks the PDU that `bytes` starts with, up to its data. There is no `format` before the ICReq.
/// A termination request is given no data, because nothing after its header is read.
inline Checked<PduLayout> parse_head(Bytes bytes, const std::optional<Format>& format) {
  using detail::invalid_field;
  Bytes rest = bytes;
  const auto common = take<CommonHeader>(rest);
  if (!common) return PduLayout{};
  const Checked<std::size_t> header_bytes = detail::check_type(common->type, format.has_value());
  if (!header_bytes) return tl::unexpected(header_bytes.error());
  if (common->header_bytes != *header_bytes) {
    return invalid_field(offsetof(CommonHeader, header_bytes), "a PDU's header has a wrong length");
  }
  const bool is_plain =
      !format || (common->type != PduType::kCommand && common->type != PduType::kHostData);
  const Format used = is_plain ? Format{} : *format;
  if (!is_plain && ((common->flags ^ used.digests) & kHeaderDigest) != 0) {
    return invalid_field(offsetof(CommonHeader, flags), "a PDU's header digest is not as agreed");
  }
  const std::uint32_t header_end = *header_bytes + used.header_digest_bytes();
  if (common->pdu_bytes < header_end ||
      (common->type == PduType::kInitRequest && common->pdu_bytes != header_end)) {
    return invalid_field(offsetof(CommonHeader, pdu_bytes), "a PDU has a wrong length");
  }
  if (bytes.size() < header_end) return PduLayout{};
  if (is_plain) return PduLayout{common->type, header_end};
  if (used.has_header_digest()) {
    rest = bytes.subspan(*header_bytes);
    const std::uint32_t sent = take<Le32>(rest).value_or(0);
    if (sent != digest_of(bytes.first(*header_bytes))) {
      return detail::fault(FatalStatus::kHeaderDigestError,
                           "a PDU's header digest is wrong; check the network", sent);
    }
  }
  const Checked<PduLayout> layout = detail::locate_data(*common, header_end, used);
  return layout && bytes.size() < layout->head_bytes ? PduLayout{} : layout;
}

/// Grants the digests and the alignment that the host asks for.
inline Checked<Format> negotiate(const InitPdu& request) {
  if (request.version != 0) {
    return detail::fault(FatalStatus::kUnsupportedParameter, "it asks for an unknown PDU format",
                         offsetof(InitPdu, version));
  }
  const std::size_t alignment_bytes = (request.alignment + 1) * 4;
  if (alignment_bytes > kMaxAlignmentBytes) {
    return detail::invalid_field(offsetof(InitPdu, alignment), "it asks for an invalid alignment");
  }
  return Format{static_cast<std::uint8_t>(request.digests & (kHeaderDigest | kDataDigest)),
                static_cast<std::uint8_t>(alignment_bytes)};
}

/// The data that one R2T has asked for.
struct Transfer {
  Le16 command_id = 0;
  std::uint32_t length_bytes = 0;  ///< 0 if there is no such transfer.
  std::uint32_t received_bytes = 0;
};

/// Checks an H2CData PDU that has `data_bytes`, against the transfer that its tag names.
inline Checked<void> check_data(const DataPdu& pdu, std::uint32_t data_bytes,
                                const Transfer& transfer) {
  using detail::invalid_field;
  if (transfer.length_bytes == 0) {
    return invalid_field(offsetof(DataPdu, tag), "it sent data that the target has not asked for");
  }
  if (pdu.command_id != transfer.command_id) {
    return invalid_field(offsetof(DataPdu, command_id), "a data PDU names the wrong command");
  }
  if (pdu.length_bytes != data_bytes || data_bytes == 0) {
    return invalid_field(offsetof(DataPdu, length_bytes), "a data PDU has a wrong data length");
  }
  if (!within(pdu.offset_bytes, data_bytes, transfer.length_bytes)) {
    return detail::fault(FatalStatus::kDataOutOfRange, "it sent more data than its command has");
  }
  if (pdu.offset_bytes != transfer.received_bytes) {
    return detail::fault(FatalStatus::kSequenceError, "it sent a command's data out of order");
  }
  const bool is_last = pdu.offset_bytes + data_bytes == transfer.length_bytes;
  if (is_last != ((pdu.common.flags & kLastData) != 0)) {
    return invalid_field(offsetof(CommonHeader, flags), "a data PDU's LAST_PDU flag is wrong");
  }
  return {};
}

/// Where a command's SGL says that its data is.
struct CommandData {
  Status status = Status::kSuccess;  ///< Otherwise the command fails, and the connection goes on.
  Bytes in_capsule;
  bool needs_transfer = false;  ///< The host waits for an R2T.
};

/// `capsule` is the data of the command's PDU.
inline CommandData find_data(const Command& command, Bytes capsule) {
  const std::uint32_t length_bytes = command.sgl.length_bytes();
  const Direction direction = command.direction();
  if (length_bytes == 0 || direction == Direction::kNone) return {};
  if (command.sgl.type() == Sgl::kTransport) {
    return {.needs_transfer = direction == Direction::kToController};
  }
  if (command.sgl.type() != Sgl::kInCapsule || direction != Direction::kToController) {
    return {error(NVME_SC_SGL_INVALID_TYPE)};
  }
  if (command.sgl.address > capsule.size()) return {error(NVME_SC_SGL_INVALID_OFFSET)};
  if (!within(command.sgl.address, length_bytes, capsule.size())) {
    return {error(NVME_SC_SGL_INVALID_DATA)};
  }
  return {.in_capsule = capsule.subspan(command.sgl.address, length_bytes)};
}

/// Fails a command whose data digest is wrong. The host sends it again.
inline constexpr Status kDamagedData = transient_error(NVME_SC_TRAN_TPORT_ERROR);

}  // namespace farblock::nvme::tcp
