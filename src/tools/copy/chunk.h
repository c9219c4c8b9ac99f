// The chunks in which a copy moves its data.
#pragma once

#include <cstdint>
#include <functional>

#include "os/memory/mapping.h"
#include "os/text/units.h"

namespace farblock::tools {

inline constexpr std::size_t kChunkBytes = 512 * kKiB;
/// The slots that every copy uses. They stay under the usual 8 MiB limit on locked memory, which
/// applies to `rdma`.
inline constexpr std::size_t kBaseSlots = 6;
/// The most slots that a distant side adds; see CopyWindow.
inline constexpr std::size_t kMaxExtraSlots = 120;
/// The largest block size. All chunks but the last are multiples of it.
inline constexpr std::size_t kChunkUnitBytes = 64 * kKiB;

/// The memory of all slots, and of a spare one. Only the slots that are used take any.
struct ChunkMemory {
  /// With `shared` it has a descriptor, so that other processes can map it.
  static Result<ChunkMemory> create(std::size_t extra_slots, bool shared);

  [[nodiscard]] std::byte* spare() const { return mapping.data(); }
  [[nodiscard]] std::byte* slot(std::size_t index) const {
    return mapping.data() + (1 + index) * kChunkBytes;
  }
  [[nodiscard]] std::size_t slots() const { return mapping.size() / kChunkBytes - 1; }

  os::Fd fd;
  os::Mapping mapping;
};

/// A range of the source.
struct Chunk {
  std::size_t slot = 0;
  std::byte* data = nullptr;  ///< The slot's memory.
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
  std::uint64_t read_bytes = 0;  ///< How much of it came from the source. The rest was a hole.
  bool hole = false;  ///< The range is all zeros and may have any size. `data` is unused.
};

/// A part of a chunk that is all zeros, or that has no whole unit of zeros.
struct Run {
  std::uint64_t offset_bytes;
  std::uint64_t size_bytes;
  const std::byte* data;  ///< Null for zeros.
};

/// Cuts `chunk` into runs, at multiples of `unit_bytes` or of a page if that is more.
Result<> for_each_run(const Chunk& chunk, std::size_t unit_bytes,
                      const std::function<Result<>(const Run&)>& take);

/// A checksum of chunks. It does not depend on their boundaries, or on which zeros are holes.
class ContentDigest {
 public:
  explicit ContentDigest(std::uint64_t seed) : seed_(seed) {}
  void add(const Chunk& chunk);
  bool operator==(const ContentDigest&) const = default;

 private:
  std::uint64_t seed_;
  std::uint64_t sum_ = 0;
};

}  // namespace farblock::tools
