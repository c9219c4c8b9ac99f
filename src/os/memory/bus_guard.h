// Survives the SIGBUS of a missing page: one of a shared file that has shrunk, or for which the
// filesystem or the system has no room.
//
// pages_present() and copy_if_present() only report such a page. Any other access to it puts a
// substitute in its place, and the mapping is *damaged* from then on: what was read from it is not
// the file's content, and what was written is lost. The mapping's other pages stay as they are,
// because other threads and the kernel may be reading them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "os/bytes.h"

namespace farblock::os {

bool bus_guard_installed();

// For os::Mapping.

struct GuardedRange {
  std::span<std::byte> bytes;
  bool writable = false;
  std::size_t unit_bytes = 0;  ///< The size of its pages.
  /// For why_missing(): the file, or -1 if it cannot shrink, and the size that the range needs.
  int fd = -1;
  std::uint64_t file_bytes = 0;
};

/// Returns the flag that says whether the range is damaged, or null if the table is full.
std::atomic<bool>* guard_range(const GuardedRange& range);
void unguard_range(std::atomic<bool>* flag);

// For code that accesses guarded memory. Thread: any. None of them allocates or locks.

namespace detail {
inline std::atomic<std::uint32_t> damaged_writable_ranges{0};
}

/// Whether any writable mapping of this process is damaged. It costs one load.
inline bool any_damage() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return detail::damaged_writable_ranges.load(std::memory_order_relaxed) != 0;
}

bool is_guarded(const void* address);
/// Whether `address` is in a writable mapping that is damaged. Call this after the access.
bool is_damaged(const void* address);

/// Touches each page, and changes no byte. False if one is missing, or if is_damaged().
/// Without the guard it does nothing, and returns true.
bool pages_present(Bytes memory, bool for_writing);

/// Returns false if a page of `from` is missing, before the copy or, in a race, during it.
bool copy_if_present(std::byte* to, Bytes from);

/// Why the mapping that holds `address` lacks a page, such as "the file behind it has shrunk".
std::string_view why_missing(const void* address);

}  // namespace farblock::os
