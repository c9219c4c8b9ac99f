#include "protocol/native/extents.h"

#include "block/extent_builder.h"
#include "block/range.h"
#include "os/error.h"

namespace farblock::protocol {

Control encode_extents(const block::ExtentMap& map) {
  Control reply{.is_large = true};
  reply.body.reserve(sizeof(ExtentsReply) + map.data.size() * sizeof(DataExtent));
  reply.append_to_body(ExtentsReply{map.end_bytes, static_cast<std::uint32_t>(map.data.size())});
  for (const block::Extent& extent : map.data) {
    reply.append_to_body(DataExtent{extent.offset_bytes, extent.length_bytes});
  }
  return reply;
}

Result<block::ExtentMap> parse_extents(const Control& reply, const ExtentsRequest& request,
                                       std::uint32_t block_size_bytes) {
  const auto malformed = [] { return fail(Errc::kProtocol, "the target's extents are malformed"); };
  const std::uint64_t start = request.offset_bytes;
  Bytes rest = reply.body;
  const auto head = take<ExtentsReply>(rest);
  if (!head || head->count > request.max_extents || head->end_bytes <= start ||
      head->end_bytes - start > request.length_bytes ||
      !block::is_aligned(start, head->end_bytes, block_size_bytes)) {
    return malformed();
  }
  block::ExtentBuilder map({start, head->end_bytes - start}, block_size_bytes, head->count);
  for (std::uint32_t i = 0; i < head->count; ++i) {
    const auto extent = take<DataExtent>(rest);
    if (!extent || extent->offset_bytes < map.position() || extent->length_bytes == 0 ||
        !within(extent->offset_bytes, extent->length_bytes, head->end_bytes) ||
        !block::is_aligned(extent->offset_bytes, extent->length_bytes, block_size_bytes)) {
      return malformed();
    }
    map.add_data(extent->offset_bytes, extent->offset_bytes + extent->length_bytes);
  }
  map.add_zeros_until(head->end_bytes);
  return map.take();
}

}  // namespace farblock::protocol
