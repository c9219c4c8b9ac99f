// Picks the pages of a scattered transfer. It is cheap enough to run inside a measurement.
#pragma once

#include <cstdint>

namespace farblock::tools {

class RandomPages {
 public:
  struct Pair {
    std::uint64_t local_offset_bytes;
    std::uint64_t remote_offset_bytes;
  };

  /// Both ends have `span_bytes`, which hold from 1 to 2^32 pages.
  RandomPages(std::uint64_t span_bytes, std::uint64_t page_bytes)
      : pages_(span_bytes / page_bytes), page_bytes_(page_bytes) {}

  Pair next() {
    // A linear congruential generator, whose high bits are good, and a mix for the low ones.
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return {pick(state_ >> 32), pick(((state_ >> 16) ^ (state_ >> 40)) & UINT32_MAX)};
  }

 private:
  [[nodiscard]] std::uint64_t pick(std::uint64_t fraction) const {
    return (fraction * pages_ >> 32) * page_bytes_;
  }

  std::uint64_t pages_;
  std::uint64_t page_bytes_;
  std::uint64_t state_ = 1;
};

}  // namespace farblock::tools
