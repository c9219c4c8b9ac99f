// The interfaces of a copy's source and destination, and the ways to open them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "farblock/disk.h"
#include "tools/copy/chunk.h"
#include "tools/copy/permissions.h"

namespace farblock::tools {

/// Thread: one at a time. Chunks are started in order, and finished in the same order.
class CopyEnd {
 public:
  virtual ~CopyEnd() = default;

  /// A source sets the chunk's range, to an empty one at its end, and starts to fill it. A
  /// destination starts to write it.
  virtual Result<> start(Chunk& chunk) = 0;
  /// Waits until the chunk is filled or written. Returns false if `wake_fd`, which may be -1,
  /// became readable first.
  virtual Result<bool> finish(const Chunk& /*chunk*/, int /*wake_fd*/) { return true; }
  /// Waits in the same way for the requests that belong to no chunk.
  virtual Result<bool> settle(int /*wake_fd*/) { return true; }
  /// How many chunks may be started and not finished.
  [[nodiscard]] virtual std::size_t depth() const { return 1; }
  /// How many slots beyond kBaseSlots it needs at present. Thread: any.
  [[nodiscard]] virtual std::size_t extra_slots() const { return 0; }
  /// The source's size or the destination's capacity. A pipe or a growing file has none.
  [[nodiscard]] virtual std::optional<std::uint64_t> size_bytes() const { return {}; }
};

class CopySource : public CopyEnd {
 public:
  /// Makes a pipe end after this many bytes, without waiting for more.
  virtual void end_after(std::uint64_t /*size_bytes*/) {}
  /// Makes a pipe end now. Thread: any.
  virtual void cancel() {}

  /// The widest permissions that a new file with this content may have.
  [[nodiscard]] virtual Permissions permissions() const { return {}; }
  /// As block::image_format(). Call it before the first chunk. It reads a pipe only with `wait`.
  virtual Result<const char*> image_format(bool /*wait*/) { return nullptr; }
  /// Whether anything has written the source since it was opened. Never kUnknown for a pipe.
  virtual Result<Written> written() = 0;
  /// A volume's mark from before the first read.
  [[nodiscard]] virtual std::optional<WriteMark> first_mark() const { return {}; }
  /// Why a volume is read as it is, if a snapshot was asked for. Otherwise empty.
  [[nodiscard]] virtual std::string why_no_snapshot() const { return {}; }
  /// Restarts at the first chunk, after the last has finished. A pipe cannot rewind.
  virtual Result<> rewind() { return {}; }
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

/// Fails if the source is known to be larger than the destination's capacity.
using FitCheck = std::function<Result<>(std::uint64_t capacity_bytes)>;

/// With DiskOptions::snapshot it reads a snapshot if it can get one.
Result<std::unique_ptr<CopySource>> open_disk_source(const std::string& address,
                                                     DiskOptions options,
                                                     const ChunkMemory& memory);
/// Errors: kInvalidArgument if it is the volume that `source` reads.
Result<std::unique_ptr<CopyDestination>> open_disk_destination(const std::string& address,
                                                               DiskOptions options,
                                                               const ChunkMemory& memory,
                                                               const CopySource& source,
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

}  // namespace farblock::tools
