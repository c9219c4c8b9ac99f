// The faults that C cannot make itself: callbacks that throw, and allocations that fail.
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <utility>

#include "check.h"

namespace {

thread_local int successes_left = -1;
thread_local std::size_t allocation_count = 0;

[[noreturn]] void throw_now() { throw std::runtime_error("thrown by a test"); }

}  // namespace

void fail_allocation_after(int successes) { successes_left = successes; }
bool allocation_failed() { return std::exchange(successes_left, -1) < 0; }
size_t allocations_of_this_thread() { return allocation_count; }

void throw_in_task(void* text) { throw std::runtime_error(static_cast<const char*>(text)); }
void throw_in_event(void* /*user_data*/, farblock_endpoint* /*endpoint*/) { throw_now(); }
void throw_in_shared_event(void* /*user_data*/, const farblock_shared_endpoint* /*endpoint*/) {
  throw_now();
}
bool throw_in_progress(void* /*user_data*/, uint64_t /*done_bytes*/, uint64_t /*total_bytes*/) {
  throw_now();
}
void throw_in_log(void* user_data, farblock_log_level /*level*/, const char* /*line*/) {
  ++*static_cast<int*>(user_data);
  throw_now();
}

// Each new has its delete, so that sanitizers see matching pairs.

void* operator new(std::size_t size_bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocation_count;
  if (successes_left >= 0 && successes_left-- == 0) return nullptr;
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
