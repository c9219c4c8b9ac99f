// The protocol data units (PDUs) of NVMe/TCP, and the encoding of those that a controller sends.
//
// A PDU is a header, the header's digest, padding, data and the data's digest. All but the header
// are optional. Users of this file link ISA-L.
#pragma once

#include <isa-l/crc.h>

#include <algorithm>
#include <array>

#include "protocol/nvme/command.h"
#include "protocol/nvme/limits.h"

namespace farblock::nvme::tcp {

enum class PduType : std::uint8_t {
  kInitRequest = 0,
  kInitResponse = 1,
  kHostTermination = 2,
  kControllerTermination = 3,
  kCommand = 4,
  kResponse = 5,
  kHostData = 6,
  kControllerData = 7,
  kReadyToTransfer = 9,
};

// The bits of CommonHeader::flags. The first two are also those of InitPdu::digests.
inline constexpr std::uint8_t kHeaderDigest = 1;
inline constexpr std::uint8_t kDataDigest = 2;
inline constexpr std::uint8_t kLastData = 4;
inline constexpr std::uint8_t kSuccess = 8;  ///< The command has succeeded, and gets no response.

struct CommonHeader {
  PduType type{};
  std::uint8_t flags = 0;
  std::uint8_t header_bytes = 0;
  std::uint8_t data_offset_bytes = 0;  ///< In the PDU.
  Le32 pdu_bytes = 0;
};

/// ICReq and ICResp.
struct InitPdu {
  CommonHeader common;
  Le16 version = 0;
  std::uint8_t alignment = 0;  ///< Of the data that this side receives, in dwords less one.
  std::uint8_t digests = 0;
  /// From a host, its R2Ts for each command less one. From a controller, an H2CData's most data.
  Le32 limit = 0;
  std::array<std::byte, 112> reserved{};
};

struct CommandPdu {
  CommonHeader common;
  Command command;
};

struct ResponsePdu {
  CommonHeader common;
  Completion completion;
};

/// H2CData, C2HData and R2T ("ready to transfer", with which a controller asks for data).
struct DataPdu {
  CommonHeader common;
  Le16 command_id = 0;
  Le16 tag = 0;           ///< Chosen by the R2T.
  Le32 offset_bytes = 0;  ///< In the command's data.
  Le32 length_bytes = 0;
  Le32 reserved = 0;
};

enum class FatalStatus : std::uint16_t {
  kInvalidHeaderField = 1,
  kSequenceError = 2,
  kHeaderDigestError = 3,
  kDataOutOfRange = 4,
  kDataLimitExceeded = 5,
  kUnsupportedParameter = 6,
};

/// Its data is the header of the PDU that was at fault. It never has digests.
struct TerminationPdu {
  CommonHeader common;
  Le16 status = 0;
  Le16 information_low = 0;
  Le16 information_high = 0;
  std::array<std::byte, 10> reserved{};
};

static_assert(sizeof(CommonHeader) == 8 && sizeof(InitPdu) == 128 && sizeof(CommandPdu) == 72);
static_assert(sizeof(ResponsePdu) == 24 && sizeof(DataPdu) == 24 && sizeof(TerminationPdu) == 24);

/// A breach of the protocol, which ends the connection.
struct Fault {
  FatalStatus status;
  std::uint32_t information;  ///< The offset of the field at fault, or the wrong header digest.
  const char* why;            ///< For the log.
};

inline constexpr std::size_t kDigestBytes = 4;
inline constexpr std::size_t kMaxAlignmentBytes = 128;
/// What each encode function writes at most.
inline constexpr std::size_t kMaxEncodedBytes = sizeof(TerminationPdu) + sizeof(InitPdu);

/// CRC32C. To continue the digest of earlier bytes, pass it as `so_far`.
inline std::uint32_t digest_of(Bytes bytes, std::uint32_t so_far = 0) {
  // ISA-L only reads the bytes.
  auto* const start = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  return ~crc32_iscsi(start, static_cast<int>(bytes.size()), ~so_far);
}

/// What the two sides have agreed on. Each encode function returns the bytes that it has written.
struct Format {
  std::uint8_t digests = 0;
  std::uint8_t alignment_bytes = 4;  ///< Of the data that the host receives.

  [[nodiscard]] bool has_header_digest() const { return (digests & kHeaderDigest) != 0; }
  [[nodiscard]] bool has_data_digest() const { return (digests & kDataDigest) != 0; }
  [[nodiscard]] std::size_t header_digest_bytes() const {
    return has_header_digest() ? kDigestBytes : 0;
  }
  [[nodiscard]] std::size_t data_digest_bytes() const {
    return has_data_digest() ? kDigestBytes : 0;
  }

  std::size_t encode_init_response(std::byte* out) const {
    return put(out,
               InitPdu{.common = {PduType::kInitResponse, 0, sizeof(InitPdu), 0, sizeof(InitPdu)},
                       .digests = digests,
                       .limit = kMaxTransferBytes});
  }

  std::size_t encode_response(std::byte* out, const Completion& completion) const {
    return put_header(out, ResponsePdu{without_data(PduType::kResponse), completion});
  }

  /// Asks for all of a command's data.
  std::size_t encode_ready_to_transfer(std::byte* out, Le16 command_id, std::uint16_t tag,
                                       std::uint32_t length_bytes) const {
    return put_header(
        out, DataPdu{without_data(PduType::kReadyToTransfer), command_id, tag, 0, length_bytes});
  }

  /// All of a C2HData PDU that comes before its data. `flags` may have kLastData and kSuccess.
  std::size_t encode_data_header(std::byte* out, Le16 command_id, std::uint32_t offset_bytes,
                                 std::uint32_t length_bytes, std::uint8_t flags) const {
    const std::size_t end = sizeof(DataPdu) + header_digest_bytes();
    const std::size_t start = alignment_bytes == 4 ? end : round_up(end, alignment_bytes);
    const CommonHeader common{
        PduType::kControllerData, static_cast<std::uint8_t>(flags | digests), sizeof(DataPdu),
        static_cast<std::uint8_t>(start),
        static_cast<std::uint32_t>(start + length_bytes + data_digest_bytes())};
    put_header(out, DataPdu{common, command_id, 0, offset_bytes, length_bytes});
    if (start != end) std::memset(out + end, 0, start - end);
    return start;
  }

  /// All of a C2HData PDU that comes after `data`.
  std::size_t encode_data_digest(std::byte* out, Bytes data) const {
    return has_data_digest() ? put(out, Le32(digest_of(data))) : 0;
  }

  /// `header` is what has arrived of the header at fault.
  static std::size_t encode_termination(std::byte* out, const Fault& fault, Bytes header) {
    header = header.first(std::min(header.size(), sizeof(InitPdu)));
    const auto size_bytes = static_cast<std::uint32_t>(sizeof(TerminationPdu) + header.size());
    out += put(out, TerminationPdu{
                        {PduType::kControllerTermination, 0, sizeof(TerminationPdu), 0, size_bytes},
                        static_cast<std::uint16_t>(fault.status),
                        static_cast<std::uint16_t>(fault.information),
                        static_cast<std::uint16_t>(fault.information >> 16)});
    std::ranges::copy(header, out);
    return size_bytes;
  }

 private:
  // A response and an R2T have the same size.
  [[nodiscard]] CommonHeader without_data(PduType type) const {
    return {type, static_cast<std::uint8_t>(digests & kHeaderDigest), sizeof(DataPdu), 0,
            static_cast<std::uint32_t>(sizeof(DataPdu) + header_digest_bytes())};
  }

  template <WireStruct T>
  static std::size_t put(std::byte* out, const T& value) {
    std::memcpy(out, &value, sizeof(T));
    return sizeof(T);
  }

  template <WireStruct T>
  std::size_t put_header(std::byte* out, const T& header) const {
    put(out, header);
    if (!has_header_digest()) return sizeof(T);
    return sizeof(T) + put(out + sizeof(T), Le32(digest_of({out, sizeof(T)})));
  }
};

}  // namespace farblock::nvme::tcp
