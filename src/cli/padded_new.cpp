// The program's operator new, which keeps any two allocations out of each other's cache lines.
//
// A queue is dozens of small objects and arrays that its worker writes for each request. malloc()
// packs them next to those of other workers: one thread sets up the queues of all of them, and a
// thread reuses what it has freed for another. Padding them here covers every one at once.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <new>

#include "os/memory/cache.h"

namespace {

constexpr std::size_t kMallocAlignmentBytes = alignof(std::max_align_t);
// The next allocation starts at most this far into a line.
constexpr std::size_t kPaddingBytes = farblock::os::kCacheLineBytes - kMallocAlignmentBytes;

void* try_to_allocate(std::size_t size_bytes, std::size_t alignment_bytes) {
  if (size_bytes > SIZE_MAX - kPaddingBytes) return nullptr;
  size_bytes += kPaddingBytes;
  if (alignment_bytes <= kMallocAlignmentBytes) return std::malloc(size_bytes);
  void* memory = nullptr;
  return posix_memalign(&memory, alignment_bytes, size_bytes) == 0 ? memory : nullptr;
}

void* allocate_padded(std::size_t size_bytes, std::size_t alignment_bytes) {
  for (;;) {
    if (void* memory = try_to_allocate(size_bytes, alignment_bytes)) return memory;
    const std::new_handler handler = std::get_new_handler();
    if (handler == nullptr) throw std::bad_alloc();
    handler();
  }
}

}  // namespace

// The standard library's array and nothrow forms call these.
void* operator new(std::size_t size_bytes) {
  return allocate_padded(size_bytes, kMallocAlignmentBytes);
}
void* operator new(std::size_t size_bytes, std::align_val_t alignment) {
  return allocate_padded(size_bytes, static_cast<std::size_t>(alignment));
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size_bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size_bytes*/,
                     std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}
