// Prefetching, and copying that bypasses the cache. A prefetch never faults.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace farblock::os {

inline constexpr std::size_t kCacheLineBytes = 64;

/// Prefetches into the second-level cache.
inline void prefetch_line(const std::byte* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // GCC drops the call of a function that only prefetches.
}

/// `size_bytes` is rounded up to four lines.
inline void prefetch_range(const std::byte* start, std::size_t size_bytes) {
  for (std::size_t at = 0; at < size_bytes; at += 4 * kCacheLineBytes) {
    prefetch_line(start + at);
    prefetch_line(start + at + kCacheLineBytes);
    prefetch_line(start + at + 2 * kCacheLineBytes);
    prefetch_line(start + at + 3 * kCacheLineBytes);
  }
}

/// memcpy() with non-temporal stores, for a destination that is neither cached nor read soon.
inline void copy_to_cold(std::byte* destination, std::span<const std::byte> source) {
#if defined(__SSE2__)
  if ((reinterpret_cast<std::uintptr_t>(destination) | source.size()) % kCacheLineBytes == 0) {
    auto* to = reinterpret_cast<__m128i*>(destination);
    const auto* from = reinterpret_cast<const __m128i*>(source.data());
#pragma GCC unroll 4
    for (std::size_t i = 0; i < source.size() / sizeof(*to); ++i) {
      _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
    }
    _mm_sfence();  // Or a later store could be seen before these.
    return;
  }
#endif
  std::memcpy(destination, source.data(), source.size());
}

}  // namespace farblock::os
