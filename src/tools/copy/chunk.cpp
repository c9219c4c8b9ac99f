#include "tools/copy/chunk.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "block/zeros.h"
#include "os/error.h"

namespace farblock::tools {

Result<ChunkMemory> ChunkMemory::create(std::size_t extra_slots, bool shared) {
  const std::size_t size_bytes = (1 + kBaseSlots + extra_slots) * kChunkBytes;
  if (shared) {
    auto memory = os::SealedMemory::create("farblock-copy", size_bytes);
    FARBLOCK_TRY(memory);
    return ChunkMemory{std::move(memory->fd), std::move(memory->mapping)};
  }
  auto mapping = os::Mapping::anonymous(size_bytes);
  FARBLOCK_TRY(mapping);
  return ChunkMemory{{}, std::move(*mapping)};
}

Result<> for_each_run(const Chunk& chunk, std::size_t unit_bytes,
                      const std::function<Result<>(const Run&)>& take) {
  if (chunk.hole) return take({chunk.offset_bytes, chunk.size_bytes, nullptr});
  const std::uint64_t step = std::max<std::uint64_t>(unit_bytes, 4 * kKiB);
  const auto zeros_at = [&](std::uint64_t at) {
    return block::is_all_zeros({chunk.data + at, std::min(step, chunk.size_bytes - at)});
  };
  for (std::uint64_t start = 0, end = 0; start < chunk.size_bytes; start = end) {
    const bool zeros = zeros_at(start);
    do {
      end = std::min(end + step, chunk.size_bytes);
    } while (end < chunk.size_bytes && zeros_at(end) == zeros);
    FARBLOCK_TRY(
        take({chunk.offset_bytes + start, end - start, zeros ? nullptr : chunk.data + start}));
  }
  return {};
}

void ContentDigest::add(const Chunk& chunk) {
  if (chunk.hole) return;
  for (std::uint64_t at = 0; at < chunk.size_bytes; at += kChunkUnitBytes) {
    const std::size_t size = std::min(kChunkUnitBytes, chunk.size_bytes - at);
    if (block::is_all_zeros({chunk.data + at, size})) continue;
    sum_ += XXH3_64bits_withSeed(chunk.data + at, size, seed_ + chunk.offset_bytes + at);
  }
}

}  // namespace farblock::tools
