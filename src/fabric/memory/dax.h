// Persistent memory: making a range of a DAX file durable by flushing the processor's caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace farblock::fabric::detail {

/// A second mapping of the file, made by libpmem2. CPU caches are indexed by physical address, so a
/// flush through this mapping also covers writes through the region's own.
struct DaxMapping {
  /// Null unless the file is DAX, libpmem2 can be loaded, and the device needs no more than a flush
  /// of the caches. msync() is right in every case, and only slower.
  static std::unique_ptr<DaxMapping> open(int fd, std::uint64_t offset_bytes,
                                          std::size_t size_bytes);

  /// A page's block is durably allocated once the page has been made writable here.
  std::span<std::byte> bytes;
  void (*flush_caches)(const void* start, std::size_t size_bytes);
  std::shared_ptr<void> owner;  ///< Unmaps it.
};

}  // namespace farblock::fabric::detail
