// The block protocol's messages on an I/O queue: requests, responses and region bindings.
#pragma once

#include <array>
#include <cstdint>

#include "block/op.h"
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

/// The first byte of a message to the target is a block::Op, or this value for a RegionBinding.
inline constexpr block::Op kRegionOpcode{128};

/// A write whose segments are in its header may bring a copy of their data as its payload. The
/// target is free to ignore that and read the segments.
struct Request {
  static constexpr std::uint8_t kForceUnitAccess = 1;
  static constexpr std::uint8_t kUnmap = 2;

  block::Op opcode;
  std::uint8_t flags;
  Le16 segment_count;
  Le32 id;  ///< Any number; the response repeats it.
  Le64 offset_bytes;
  Le64 length_bytes;
};
static_assert(sizeof(Request) == 24);

struct Segment {
  Le32 region;  ///< RegionBinding::index.
  Le32 length_bytes;
  Le64 offset_bytes;
};
static_assert(sizeof(Segment) == 16);

/// Binds a region to an index on this queue, replacing any earlier binding. It has no response.
struct RegionBinding {
  block::Op opcode = kRegionOpcode;
  std::array<std::uint8_t, 3> reserved{};
  Le32 index = 0;
  std::array<std::byte, 32> descriptor{};  ///< The fabric's descriptor of the region.
};
static_assert(sizeof(RegionBinding) == 40);

struct Response {
  Le32 id;
  Le16 status;
  Le16 reserved;
  /// The volume's count of failed syncs at the end of a flush, or before a request changed it.
  Le64 failed_syncs;
};
static_assert(sizeof(Response) == 16);

/// In a queue's Hello: the client knows WaitNotice.
inline constexpr std::uint64_t kFeatureWaitNotices = 1 << 16;

/// Comes a few times a second while requests of the queue wait for the volume's limits. Its size
/// tells it from a Response.
struct WaitNotice {
  Le64 reserved = 0;
};
static_assert(sizeof(WaitNotice) == 8);

/// Checks a request's form. Its range and its segments are checked apart from this.
/// Errors: kUnsupported (an unknown opcode or flag), kInvalidArgument (too many segments).
constexpr Errc check(const Request& request) {
  if (request.opcode > block::Op::kWriteZeroes ||
      (request.flags & ~(Request::kForceUnitAccess | Request::kUnmap)) != 0) {
    return Errc::kUnsupported;
  }
  const std::uint32_t max_segments = block::moves_data(request.opcode) ? kMaxSegments : 0;
  return request.segment_count <= max_segments ? Errc::kOk : Errc::kInvalidArgument;
}

}  // namespace farblock::protocol
