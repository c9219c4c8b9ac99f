// Carries out a compare-and-swap or fetch-and-add on memory that this process has mapped.
#pragma once

#include <endian.h>

#include <atomic>
#include <bit>
#include <cstdint>

#include "fabric/provider.h"

namespace farblock::fabric {

inline bool is_word_aligned(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address) % sizeof(std::uint64_t) == 0;
}

/// Changes the aligned word at `address`, and returns its old value.
inline std::uint64_t apply_with_cpu(std::byte* address, const Atomic& change) {
  static_assert(std::atomic_ref<std::uint64_t>::is_always_lock_free, "processes share no lock");
  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(address));
  if (change.kind == Atomic::Kind::kCompareSwap) {
    std::uint64_t found = htole64(change.expected);
    word.compare_exchange_strong(found, htole64(change.operand));
    return le64toh(found);
  }
  if constexpr (std::endian::native == std::endian::little) return word.fetch_add(change.operand);
  std::uint64_t found = word.load();
  while (!word.compare_exchange_weak(found, htole64(le64toh(found) + change.operand))) {
  }
  return le64toh(found);
}

/// The error for a word whose offset is aligned, in a region whose start is not.
[[gnu::cold]] Error misaligned_atomic();

/// The owner's part: changes a word inside `region` in the way that all its peers use, and returns
/// the old value. `link` is the one that the request came on.
Result<std::uint64_t> apply_for_peer(Link& link, const Slice& region, std::uint64_t offset_bytes,
                                     const Atomic& change);

}  // namespace farblock::fabric
