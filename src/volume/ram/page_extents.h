// Finds which pages of private anonymous memory hold data, by asking the kernel's page tables.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "block/extents.h"
#include "os/bytes.h"
#include "os/fd.h"

namespace farblock::volume {

/// A page that is neither in memory nor swapped out reads as zeros. mincore() would not do: it
/// cannot tell such a page from one that is swapped out. Thread: one at a time.
class PageExtents {
 public:
  /// Returns nothing if the kernel does not show this process its page tables.
  static std::optional<PageExtents> open();

  /// Describes `memory`, which starts on a page, from `offset_bytes` on. The result is in whole
  /// pages, so it may reach beyond both ends, and takes a few milliseconds at most. No page may be
  /// freed meanwhile: an older kernel would then shift its answer. Returns nothing on failure.
  [[nodiscard]] std::optional<block::ExtentMap> find(Bytes memory,
                                                     std::uint64_t offset_bytes) const;

 private:
  explicit PageExtents(os::Fd fd) : fd_(std::move(fd)) {}
  // These take and give addresses.
  [[nodiscard]] std::optional<block::ExtentMap> scan(std::uint64_t start, std::uint64_t end) const;
  [[nodiscard]] std::optional<block::ExtentMap> read(std::uint64_t start, std::uint64_t end) const;

  os::Fd fd_;
};

}  // namespace farblock::volume
