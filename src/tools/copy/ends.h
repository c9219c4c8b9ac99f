// The two ends of a copy, and the chunks that pass between them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "farblock/disk.h"
#include "os/fd.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"
#include "tools/copy/permissions.h"

namespace farblock::tools {

// Together they stay under the usual limit on locked memory, of 8 MiB, which `rdma` counts against.
inline constexpr std::size_t kChunkBytes = 512 * kKiB;
inline constexpr std::size_t kChunkSlots = 6;
/// The largest block size. All chunks but the last are multiples of it.
inline constexpr std::size_t kChunkUnitBytes = 64 * kKiB;

/// The memory of all slots, and a spare one. It has a descriptor, so that the disks on both sides
/// can share it.
struct ChunkMemory {
  static Result<ChunkMemory> create();
  [[nodiscard]] std::byte* slot(std::size_t index) const {
    return mapping.data() + index * kChunkBytes;
  }

  os::Fd fd;
  os::Mapping mapping;
};

/// A range of the source.
struct Chunk {
  std::size_t slot = 0;
  std::byte* data = nullptr;  ///< The slot's memory.
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
  bool hole = false;  ///< All zeros, which are not in `data`; of any size.
};

/// Thread: one at a time. Chunks are started in order, and finished in the same order.
class CopyEnd {
 public:
  virtual ~CopyEnd() = default;

  /// A source sets the chunk's range, to an empty one at its end, and starts to fill it. A
  /// destination starts to write it.
  virtual Result<> start(Chunk& chunk) = 0;
  /// Waits until that is done.
  virtual Result<> finish(const Chunk& /*chunk*/) { return {}; }
  /// How many chunks may be started and not finished.
  [[nodiscard]] virtual std::size_t depth() const { return 1; }
  /// What a source holds, or what a destination can hold; nothing for a pipe or a growing file.
  [[nodiscard]] virtual std::optional<std::uint64_t> size_bytes() const { return {}; }
};

class CopySource : public CopyEnd {
 public:
  /// A pipe ends after this much, with no wait for more.
  virtual void end_after(std::uint64_t /*size_bytes*/) {}
  /// Any thread: a pipe ends now.
  virtual void cancel() {}

  /// The most that a new file with this content may allow.
  [[nodiscard]] virtual Permissions permissions() const { return {}; }
  /// Before the first chunk: see block::image_format(). A pipe is looked at only with `wait`.
  virtual Result<const char*> image_format(bool /*wait*/) { return nullptr; }
  /// Whether anything has written the source since it was opened. Never kUnknown for a pipe.
  virtual Result<Written> written() = 0;
  /// After the last chunk: the next one is the first again. Not for a pipe.
  virtual void rewind() {}
};

class CopyDestination : public CopyEnd {
 public:
  /// Fails if a copy cannot end after this many bytes.
  [[nodiscard]] virtual Result<> check_end(std::uint64_t /*size_bytes*/) const { return {}; }
  /// Makes the whole copy durable.
  virtual Result<> commit(std::uint64_t size_bytes) = 0;
  /// Whether the destination stays as it was until commit().
  [[nodiscard]] virtual bool is_atomic() const { return false; }
};

/// Fails if the source is known to be larger than this.
using FitCheck = std::function<Result<>(std::uint64_t capacity_bytes)>;

Result<std::unique_ptr<CopySource>> open_disk_source(const std::string& address,
                                                     DiskOptions options,
                                                     const ChunkMemory& memory);
Result<std::unique_ptr<CopyDestination>> open_disk_destination(const std::string& address,
                                                               DiskOptions options,
                                                               const ChunkMemory& memory,
                                                               const FitCheck& fits);

struct FileDestinationOptions {
  FitCheck fits;
  Permissions permissions;  ///< For a file that does not exist yet.
  bool in_place = false;    ///< See CopyOptions.
};

// `path` may be "-". `name` is for messages.
Result<std::unique_ptr<CopySource>> open_file_source(const std::string& path,
                                                     const std::string& name);
Result<std::unique_ptr<CopyDestination>> open_file_destination(
    const std::string& path, const std::string& name, const FileDestinationOptions& options);

/// A part of a chunk that is all zeros, or that has no whole unit of zeros.
struct Run {
  std::uint64_t offset_bytes;
  std::uint64_t size_bytes;
  const std::byte* data;  ///< Null for zeros.
};

/// Cuts `chunk` into runs, at multiples of `unit_bytes` or of a page if that is more.
Result<> for_each_run(const Chunk& chunk, std::size_t unit_bytes,
                      const std::function<Result<>(const Run&)>& take);

/// A checksum of chunks, the same however they are cut and wherever zeros are holes.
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
