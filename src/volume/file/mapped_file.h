// Reads of a file that lives in RAM, made through a mapping of it and so with no system call.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "os/memory/mapping.h"

namespace farblock::volume {

/// It avoids holes, since reading one through a mapping fills it; only a read that races with the
/// making of one can. After a fault, as in a file that was shortened, it reads no more.
/// Thread: any.
class MappedFile {
 public:
  /// Of the first `size_bytes`. Null if that is not possible, as without os::install_bus_guard().
  static std::unique_ptr<MappedFile> create(int fd, std::uint64_t size_bytes);

  /// False if the range has to be read in the usual way; `segments` may then hold anything.
  [[nodiscard]] bool read(std::uint64_t offset_bytes, std::uint64_t length_bytes,
                          std::span<const iovec> segments);
  /// Before and after anything that may make a hole in the range.
  void forget(std::uint64_t offset_bytes, std::uint64_t length_bytes);
  /// From now on, read() gives false.
  void stop_reading();

  /// Only to prefetch from.
  [[nodiscard]] std::span<const std::byte> bytes() const { return file_.bytes(); }

 private:
  MappedFile(os::Mapping file, os::Mapping states)
      : file_(std::move(file)), states_(std::move(states)) {}
  bool is_whole(std::uint64_t chunk);
  [[nodiscard]] bool examine(std::uint64_t chunk) const;

  const os::Mapping file_;
  const os::Mapping states_;  // A byte for each chunk: kWhole, or a count of its reads.
  std::atomic<bool> stopped_{false};
};

}  // namespace farblock::volume
