// The replacements. Each new has its delete, so that sanitizers see matching pairs.
#include "fabric/allocations.h"

#include <cstdlib>
#include <new>

namespace {

thread_local std::size_t count = 0;

}  // namespace

std::size_t farblock::fabric::allocations() { return count; }

void* operator new(std::size_t size_bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++count;
  return std::malloc(size_bytes == 0 ? 1 : size_bytes);
}

void* operator new(std::size_t size_bytes) {
  void* memory = operator new(size_bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size_bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, const std::nothrow_t& /*tag*/) noexcept { std::free(memory); }
