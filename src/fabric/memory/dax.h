// Persistent memory: making a range of a DAX file durable by flushing the processor's caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace farblock::fabric::detail {

/// A mapping of our own, by libpmem2, beside whichever the data is written through. Caches go by
/// physical address, so a flush through one covers both.
class DaxMapping {
 public:
  /// Null unless the file is DAX, libpmem2 can be loaded, and the device needs no more than a flush
  /// of the caches. msync() is right in every case, and only slower.
  static std::unique_ptr<DaxMapping> open(int fd, std::uint64_t offset_bytes,
                                          std::size_t size_bytes);
  virtual ~DaxMapping() = default;

  /// A page's place in the file is durable once the page has been made writable here.
  [[nodiscard]] virtual std::span<std::byte> bytes() const = 0;
  virtual void flush_caches(std::span<std::byte> range) const = 0;
};

}  // namespace farblock::fabric::detail
