// Translates the NVM command set to block operations, and their results to status codes.
#pragma once

#include "block/op.h"
#include "farblock/result.h"
#include "protocol/nvme/command.h"
#include "protocol/nvme/limits.h"

namespace farblock::nvme {

struct BlockOperation {
  Status status = Status::kSuccess;  ///< Otherwise the command is invalid.
  block::Op operation = block::Op::kRead;
  bool force_unit_access = false;
  bool unmap = false;
  std::uint64_t offset_bytes = 0;
  std::uint64_t length_bytes = 0;
};

constexpr bool is_read_or_write(const Command& command) {
  return command.opcode == nvme_cmd_read || command.opcode == nvme_cmd_write;
}

/// How many ranges a Dataset Management command has.
constexpr std::size_t range_count(const Command& command) { return (command.cdw10 & 0xff) + 1; }

namespace detail {

struct DatasetRange {
  Le32 attributes;
  Le32 blocks;
  Le64 first_block;
};

constexpr void set_range(BlockOperation& decoded, std::uint64_t first_block, std::uint64_t blocks,
                         unsigned block_shift) {
  if (first_block > UINT64_MAX >> block_shift) decoded.status = error(NVME_SC_LBA_RANGE);
  decoded.offset_bytes = first_block << block_shift;
  decoded.length_bytes = blocks << block_shift;
}

inline BlockOperation decode_last_range(const Command& command, Bytes data, unsigned block_shift) {
  BlockOperation decoded{.operation = block::Op::kDiscard};
  const std::size_t count = range_count(command);
  if (data.size() < count * sizeof(DatasetRange)) {
    decoded.status = error(NVME_SC_SGL_INVALID_DATA);
    return decoded;
  }
  // The other attributes are hints, which leave nothing to do.
  if ((command.cdw11 & NVME_DSMGMT_AD) == 0) return decoded;
  data = data.subspan((count - 1) * sizeof(DatasetRange));
  const DatasetRange range = *take<DatasetRange>(data);
  set_range(decoded, range.first_block, range.blocks, block_shift);
  return decoded;
}

}  // namespace detail

/// Blocks have 1 << `block_shift` bytes. Of a Dataset Management command, whose list is in `data`,
/// this decodes only the last range.
inline BlockOperation decode(const Command& command, Bytes data, unsigned block_shift) {
  constexpr std::uint32_t kForceUnitAccess = 1U << 30;
  constexpr std::uint32_t kDeallocate = 1U << 25;
  BlockOperation decoded;
  if (is_read_or_write(command) || command.opcode == nvme_cmd_write_zeroes) [[likely]] {
    const bool zeroes = command.opcode == nvme_cmd_write_zeroes;
    decoded.operation = zeroes                            ? block::Op::kWriteZeroes
                        : command.opcode == nvme_cmd_read ? block::Op::kRead
                                                          : block::Op::kWrite;
    decoded.force_unit_access = (command.cdw12 & kForceUnitAccess) != 0;
    decoded.unmap = zeroes && (command.cdw12 & kDeallocate) != 0;
    detail::set_range(decoded, std::uint64_t{command.cdw11} << 32 | command.cdw10,
                      (command.cdw12 & 0xffff) + 1, block_shift);
    if (!zeroes && command.sgl.length_bytes() != decoded.length_bytes) {
      decoded.status = error(NVME_SC_SGL_INVALID_DATA);
    }
  } else if (command.opcode == nvme_cmd_dsm) {
    decoded = detail::decode_last_range(command, data, block_shift);
  } else if (command.opcode == nvme_cmd_flush) {
    decoded.operation = block::Op::kFlush;
  } else {
    return {.status = error(NVME_SC_INVALID_OPCODE)};
  }
  const bool flushes_all = command.opcode == nvme_cmd_flush && command.nsid == NVME_NSID_ALL;
  if (command.nsid != kNamespaceId && !flushes_all) decoded.status = error(NVME_SC_INVALID_NS);
  if (command.is_fused()) decoded.status = error(NVME_SC_INVALID_FIELD);
  return decoded;
}

/// No failure may be retried: a flush that the host repeated would succeed, and hide a loss.
constexpr Status status_of(Errc result, block::Op operation) {
  switch (result) {
    case Errc::kOk: return Status::kSuccess;
    case Errc::kOutOfRange: return error(NVME_SC_LBA_RANGE);
    case Errc::kReadOnly: return error(NVME_SC_NS_WRITE_PROTECTED);
    case Errc::kNoSpace: return error(NVME_SC_CAP_EXCEEDED);
    case Errc::kInvalidArgument: return error(NVME_SC_INVALID_FIELD);
    default:
      return error(operation == block::Op::kRead ? NVME_SC_READ_ERROR : NVME_SC_WRITE_FAULT,
                   NVME_SCT_MEDIA);
  }
}

}  // namespace farblock::nvme
