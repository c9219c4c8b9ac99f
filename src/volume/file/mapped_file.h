// Reads a file on tmpfs through a mapping, which needs no system call.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "os/memory/mapping.h"
#include "volume/per_worker.h"

namespace farblock::volume {

/// It skips holes, because reading one through a mapping allocates it. Only a read that races with
/// a discard can do that. After a fault, as in a file that was shortened, every read() fails.
/// Thread: any.
class MappedFile {
 public:
  /// Maps the first `size_bytes`. Returns null if it cannot, as without os::install_bus_guard().
  static std::unique_ptr<MappedFile> create(int fd, std::uint64_t size_bytes);

  /// Returns false if the range needs a system call to read; `segments` may then hold anything.
  [[nodiscard]] bool read(std::uint64_t offset_bytes, std::uint64_t length_bytes,
                          std::span<const iovec> segments);
  /// Call it before and after anything that may make a hole in the range.
  void forget(std::uint64_t offset_bytes, std::uint64_t length_bytes);
  /// From now on, read() returns false.
  void stop_reading();

  /// The end of the pages in memory that follow one another from `offset_bytes` on, or an earlier
  /// one of them. Returns `offset_bytes` or less if it knows of none. Blocks for under 1 ms.
  [[nodiscard]] std::uint64_t resident_until(std::uint64_t offset_bytes, std::uint64_t limit) const;

  /// Use it only for prefetching.
  [[nodiscard]] std::span<const std::byte> bytes() const { return file_.bytes(); }

 private:
  // A byte for each chunk: how often one worker has read it without the mapping.
  struct ReadCounts {
    explicit ReadCounts(std::size_t chunks) : bytes(os::Mapping::anonymous(chunks)) {}
    Result<os::Mapping> bytes;
  };

  MappedFile(os::Mapping file, os::Mapping states)
      : file_(std::move(file)), states_(std::move(states)) {}
  bool is_whole(std::uint64_t chunk);
  bool is_due(std::uint64_t chunk);
  [[nodiscard]] bool examine(std::uint64_t chunk) const;

  const os::Mapping file_;
  const os::Mapping states_;  // A byte for each chunk: kWhole, and a count of forget() calls.
  std::atomic<bool> stopped_{false};
  PerWorker<ReadCounts> read_counts_;
};

}  // namespace farblock::volume
