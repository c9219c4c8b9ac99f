// The chunks' memory, and finding the zeros in it.
#include "tools/copy_ends.h"

#include <algorithm>
#include <cstring>

#include "os/error.h"

namespace farblock::tools {

Result<ChunkMemory> ChunkMemory::create() {
  constexpr std::size_t kBytes = (kChunkSlots + 1) * kChunkBytes;
  auto fd = os::create_sealed_memory("farblock-copy", kBytes);
  FARBLOCK_TRY(fd);
  auto mapping = os::Mapping::of_file(fd->get(), 0, kBytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  return ChunkMemory{std::move(*fd), std::move(*mapping)};
}

Result<> for_each_run(const Chunk& chunk, std::size_t unit_bytes,
                      const std::function<Result<>(const Run&)>& take) {
  if (chunk.hole) return take({chunk.offset_bytes, chunk.size_bytes, nullptr});
  const std::uint64_t step = std::max<std::uint64_t>(unit_bytes, 4 * kKiB);
  const auto zeros_at = [&](std::uint64_t at) {
    const std::byte* data = chunk.data + at;
    const std::uint64_t size = std::min(step, chunk.size_bytes - at);
    return data[0] == std::byte{0} && std::memcmp(data, data + 1, size - 1) == 0;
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

}  // namespace farblock::tools
