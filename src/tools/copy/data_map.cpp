#include "tools/copy/data_map.h"

#include <algorithm>
#include <cstring>

#include "os/bytes.h"
#include "os/error.h"

namespace farblock::tools {
namespace {

/// Keeps the progress moving while a destination writes zeros, with few chunks for a huge source.
std::uint64_t max_hole_bytes(std::uint64_t size_bytes) {
  return std::max(256 * kMiB, round_down(size_bytes / 1024, 256 * kMiB));
}

}  // namespace

Extent clip(const Extent& extent, std::uint64_t start, std::uint64_t end) {
  const std::uint64_t first = std::max(extent.offset_bytes, start);
  const std::uint64_t last = std::min(extent.offset_bytes + extent.size_bytes, end);
  return first < last ? Extent{first, last - first} : Extent{end, 0};
}

Result<Extent> plan_chunk(DataMap& map, std::uint64_t offset_bytes, std::uint64_t size_bytes,
                          Chunk& chunk) {
  chunk = {chunk.slot, chunk.data, offset_bytes};
  const std::uint64_t left_bytes = size_bytes - offset_bytes;
  if (left_bytes == 0) return Extent{offset_bytes, 0};
  auto data =
      map.next_data(offset_bytes, offset_bytes + std::min(left_bytes, max_hole_bytes(size_bytes)));
  FARBLOCK_TRY(data);
  const std::uint64_t start = data->offset_bytes;
  chunk.size_bytes = round_down(start - offset_bytes, kChunkUnitBytes);
  chunk.hole = chunk.size_bytes != 0;
  if (chunk.hole) return Extent{offset_bytes, 0};

  // A hole of less than a unit is read, and found again as zeros.
  const std::uint64_t limit = offset_bytes + std::min<std::uint64_t>(left_bytes, kChunkBytes);
  std::uint64_t end = start;
  while (data->size_bytes != 0) {
    end = std::min(data->offset_bytes + data->size_bytes, limit);
    if (end == limit) break;
    data = map.next_data(end, std::min(end + kChunkUnitBytes, limit));
    FARBLOCK_TRY(data);
  }
  chunk.size_bytes = std::min(round_up(end, kChunkUnitBytes), limit) - offset_bytes;
  chunk.read_bytes = end - start;
  std::memset(chunk.data, 0, start - offset_bytes);
  std::memset(chunk.data + (end - offset_bytes), 0, offset_bytes + chunk.size_bytes - end);
  return Extent{start, end - start};
}

}  // namespace farblock::tools
