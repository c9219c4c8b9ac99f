// The virtio block device's features, configuration and requests (virtio 1.2, section 5.2).
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::virtio::blk {

/// Positions and lengths on the wire are in sectors, whatever the block size.
inline constexpr std::uint32_t kSectorBytes = 512;
inline constexpr std::size_t kSerialBytes = 20;
/// Starts the serial number of a farblock volume that lives in its target's memory.
inline constexpr std::string_view kRamSerialPrefix = "fb-ram-";

inline constexpr std::uint64_t kFeatureSizeMax = 1U << 1;
inline constexpr std::uint64_t kFeatureSegMax = 1U << 2;
inline constexpr std::uint64_t kFeatureReadOnly = 1U << 5;
inline constexpr std::uint64_t kFeatureBlockSize = 1U << 6;
inline constexpr std::uint64_t kFeatureFlush = 1U << 9;
inline constexpr std::uint64_t kFeatureTopology = 1U << 10;
inline constexpr std::uint64_t kFeatureCacheSwitch = 1U << 11;
inline constexpr std::uint64_t kFeatureQueues = 1U << 12;
inline constexpr std::uint64_t kFeatureDiscard = 1U << 13;
inline constexpr std::uint64_t kFeatureWriteZeroes = 1U << 14;

struct Config {
  Le64 capacity_sectors;
  Le32 max_segment_bytes;
  Le32 max_segments;
  Le32 geometry;
  Le32 block_size_bytes;
  std::uint8_t physical_block_exponent;
  std::uint8_t alignment_offset_blocks;
  Le16 min_io_blocks;
  Le32 optimal_io_blocks;
  std::uint8_t writeback;
  std::uint8_t unused;
  Le16 queues;
  Le32 max_discard_sectors;
  Le32 max_discard_ranges;
  Le32 discard_alignment_sectors;
  Le32 max_write_zeroes_sectors;
  Le32 max_write_zeroes_ranges;
  std::uint8_t write_zeroes_may_unmap;
  /// Padding, and the fields of secure erase and zones. Front ends read them regardless.
  std::uint8_t not_offered[39];
};
static_assert(sizeof(Config) == 96);

/// Every device since virtio 1.1 has at least this much configuration.
inline constexpr std::size_t kBasicConfigBytes = offsetof(Config, write_zeroes_may_unmap) + 1;

enum class Type : std::uint32_t {
  kRead = 0,
  kWrite = 1,
  kFlush = 4,
  kGetSerial = 8,
  kDiscard = 11,
  kWriteZeroes = 13,
};

constexpr std::string_view name_of(Type type) {
  switch (type) {
    case Type::kRead: return "read";
    case Type::kWrite: return "write";
    case Type::kFlush: return "flush";
    case Type::kGetSerial: return "query of the serial number";
    case Type::kDiscard: return "discard";
    case Type::kWriteZeroes: return "write-zeroes";
  }
  return "request";
}

enum class Status : std::uint8_t { kOk = 0, kIoError = 1, kUnsupported = 2 };

constexpr Errc to_errc(Status status) {
  if (status == Status::kOk) return Errc::kOk;
  return status == Status::kUnsupported ? Errc::kUnsupported : Errc::kIo;
}
constexpr Status to_status(Errc result) {
  if (result == Errc::kOk) return Status::kOk;
  return result == Errc::kUnsupported ? Status::kUnsupported : Status::kIoError;
}

struct Header {
  Le32 type;
  Le32 reserved;
  Le64 sector;
};
static_assert(sizeof(Header) == 16);

/// The data of a discard or a write-zeroes.
struct Range {
  static constexpr std::uint32_t kUnmap = 1;

  Le64 sector;
  Le32 sectors;
  Le32 flags;
};
static_assert(sizeof(Range) == 16);

}  // namespace farblock::virtio::blk
