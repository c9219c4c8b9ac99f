// Repeatable random numbers that cost about a nanosecond.
#pragma once

#include <cstdint>
#include <span>

#include "os/bytes.h"

namespace farblock::tools {

/// SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  /// Each bit of the result depends on every bit of `value`.
  static constexpr std::uint64_t mix(std::uint64_t value) {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
  }

  std::uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }
  std::uint64_t below(std::uint64_t limit) { return (__uint128_t{next()} * limit) >> 64; }

  /// The size of `bytes` must be a multiple of 8. The bytes are the same on every machine.
  void fill(std::span<std::byte> bytes) {
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(Le64)) {
      const Le64 word = next();
      std::memcpy(bytes.data() + at, &word, sizeof(word));
    }
  }

 private:
  std::uint64_t state_;
};

}  // namespace farblock::tools
