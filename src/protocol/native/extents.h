// The extents step: which ranges of a session's volume hold data.
#pragma once

#include <cstdint>

#include "block/extents.h"
#include "protocol/native/control.h"

namespace farblock::protocol {

/// The body of kExtents. The range is whole blocks of the volume, and is not empty.
struct ExtentsRequest {
  Le64 offset_bytes = 0;
  Le64 length_bytes = 0;
  Le32 max_extents = 0;  ///< At least 1. The target takes more than kMaxExtents as that many.
  Le32 reserved = 0;
};
static_assert(sizeof(ExtentsRequest) == 24);

/// The body of the reply starts with this, and `count` of DataExtent follow.
struct ExtentsReply {
  Le64 end_bytes = 0;  ///< The reply describes the range up to here, which is above its start.
  Le32 count = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(ExtentsReply) == 16);

struct DataExtent {
  Le64 offset_bytes = 0;
  Le64 length_bytes = 0;
};
static_assert(sizeof(DataExtent) == 16);

inline constexpr std::uint32_t kMaxExtents =
    (kMaxLargeReplyBytes - sizeof(ExtentsReply)) / sizeof(DataExtent);

/// `map` has kMaxExtents at most.
Control encode_extents(const block::ExtentMap& map);

/// Joins extents that touch. Errors: kProtocol unless the reply is a valid answer to `request`.
Result<block::ExtentMap> parse_extents(const Control& reply, const ExtentsRequest& request,
                                       std::uint32_t block_size_bytes);

}  // namespace farblock::protocol
