// The block protocol's messages on a queue: requests, responses and the naming of regions.
#pragma once

#include <array>
#include <cstdint>

#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::protocol {

// This version's limits. A target states its own in VolumeDescriptor.
inline constexpr std::uint32_t kMaxRequestBytes = 4 << 20;
inline constexpr std::uint32_t kMaxSegments = 256;
inline constexpr std::uint32_t kMaxQueues = 256;
inline constexpr std::uint32_t kMaxDepth = 1024;
inline constexpr std::uint32_t kMaxRegions = 4096;

/// Up to this many segments follow a request in its header; more are its payload.
inline constexpr std::uint32_t kHeaderSegments = 14;

/// The first byte of every message to the target.
enum class Kind : std::uint8_t {
  kRead = 0,
  kWrite = 1,
  kFlush = 2,
  kDiscard = 3,
  kWriteZeroes = 4,
  kRegion = 128,
};

/// A write whose segments are in its header may bring a copy of their data as its payload. The
/// target is free to ignore that and read the segments.
struct Request {
  static constexpr std::uint8_t kForceUnitAccess = 1;
  static constexpr std::uint8_t kUnmap = 2;

  Kind kind;
  std::uint8_t flags;
  Le16 segment_count;
  Le32 id;  ///< Any number; the response repeats it.
  Le64 offset_bytes;
  Le64 length_bytes;
};
static_assert(sizeof(Request) == 24);

struct Segment {
  Le32 region;  ///< RegionName::index.
  Le32 length_bytes;
  Le64 offset_bytes;
};
static_assert(sizeof(Segment) == 16);

/// Gives a region its index on this queue, in place of any that had it. It has no response.
struct RegionName {
  Kind kind = Kind::kRegion;
  std::array<std::uint8_t, 3> reserved{};
  Le32 index = 0;
  std::array<std::byte, 32> descriptor{};  ///< The fabric's.
};
static_assert(sizeof(RegionName) == 40);

struct Response {
  Le32 id;
  Le16 status;
  Le16 reserved;
  /// The count in the cache epoch: when a flush ended, or before a request changed the volume.
  Le64 failed_syncs;
};
static_assert(sizeof(Response) == 16);

constexpr bool moves_data(Kind kind) { return kind == Kind::kRead || kind == Kind::kWrite; }

constexpr bool changes_volume(Kind kind) { return kind != Kind::kRead && kind != Kind::kFlush; }

/// What a request is checked against.
struct Bounds {
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 0;  ///< A power of two.
  bool writable = false;
};

/// All that can be known without looking at the segments.
/// Errors: kUnsupported (an unknown kind or flag), kInvalidArgument, kReadOnly, kOutOfRange.
constexpr Errc check(const Request& request, const Bounds& bounds) {
  if (request.kind > Kind::kWriteZeroes ||
      (request.flags & ~(Request::kForceUnitAccess | Request::kUnmap)) != 0) {
    return Errc::kUnsupported;
  }
  const bool data = moves_data(request.kind);
  if (request.segment_count > (data ? kMaxSegments : 0)) return Errc::kInvalidArgument;
  if (request.kind == Kind::kFlush) return Errc::kOk;
  if (changes_volume(request.kind) && !bounds.writable) return Errc::kReadOnly;
  if (((request.offset_bytes | request.length_bytes) & (bounds.block_size_bytes - 1)) != 0 ||
      (data && request.length_bytes > kMaxRequestBytes)) {
    return Errc::kInvalidArgument;
  }
  return within(request.offset_bytes, request.length_bytes, bounds.size_bytes) ? Errc::kOk
                                                                               : Errc::kOutOfRange;
}

/// Such as "write-zeroes".
constexpr const char* name_of(Kind kind) {
  switch (kind) {
    case Kind::kRead: return "read";
    case Kind::kWrite: return "write";
    case Kind::kFlush: return "flush";
    case Kind::kDiscard: return "discard";
    case Kind::kWriteZeroes: return "write-zeroes";
    case Kind::kRegion: break;
  }
  return "unknown request";
}

}  // namespace farblock::protocol
