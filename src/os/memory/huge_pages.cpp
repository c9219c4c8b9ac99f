#include "os/memory/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>

#include "os/bytes.h"
#include "os/memory/mapping.h"

// The C library's headers have it since glibc 2.37.
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

namespace farblock::os {

void back_with_huge_pages(std::span<std::byte> memory) {
  // What one page of the page tables maps.
  const std::size_t huge_bytes = page_bytes() / sizeof(std::uint64_t) * page_bytes();
  const std::size_t size_bytes = round_down(memory.size(), huge_bytes);
  if (size_bytes == 0) return;

  // The kernel needs a mapping that is aligned as the file is, so this makes a second one.
  const auto room = Mapping::anonymous(size_bytes + huge_bytes);
  if (!room) return;
  const auto start = reinterpret_cast<std::uintptr_t>(room->data());
  std::byte* const aligned = room->data() + (round_up(start, huge_bytes) - start);
  if (mremap(memory.data(), 0, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, aligned) != aligned)
    return;

  for (std::size_t offset = 0; offset < size_bytes; offset += huge_bytes) {
    // It refuses a range that has no page yet.
    if (madvise(aligned + offset, page_bytes(), MADV_POPULATE_WRITE) != 0) return;
    if (madvise(aligned + offset, huge_bytes, MADV_COLLAPSE) != 0) return;
  }
}

}  // namespace farblock::os
