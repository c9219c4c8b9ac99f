// The program's operator new, which this test is linked with.
#include <gtest/gtest.h>

#include <cstdint>
#include <map>
#include <new>
#include <vector>

#include "os/memory/cache.h"

namespace farblock {
namespace {

struct alignas(32) Aligned {
  std::byte first;
};

TEST(PaddedNew, no_two_allocations_share_a_cache_line) {
  std::map<std::uintptr_t, int> users_of_line;
  const auto note = [&](const auto& array) {
    const auto start = reinterpret_cast<std::uintptr_t>(array.data());
    const auto last = reinterpret_cast<std::uintptr_t>(array.data() + array.size()) - 1;
    EXPECT_EQ(start % alignof(decltype(array.front())), 0U);
    for (auto line = start / os::kCacheLineBytes; line <= last / os::kCacheLineBytes; ++line) {
      EXPECT_EQ(++users_of_line[line], 1);
    }
  };
  std::vector<std::vector<std::byte>> plain(200);
  std::vector<std::vector<Aligned>> aligned(plain.size());
  for (std::size_t i = 0; i < plain.size(); ++i) plain[i].resize(1 + i);
  for (std::size_t i = 0; i < aligned.size(); ++i) aligned[i].resize(1 + i % 4);
  for (const auto& array : plain) note(array);
  for (const auto& array : aligned) note(array);
}

TEST(PaddedNew, a_size_that_the_padding_would_wrap_is_refused) {
  const volatile std::size_t size_bytes = SIZE_MAX - 8;  // Or the compiler refuses it first.
  EXPECT_THROW(operator delete(operator new(size_bytes)), std::bad_alloc);
  void* const memory = operator new[](size_bytes, std::nothrow);
  EXPECT_EQ(memory, nullptr);
  operator delete[](memory);
}

}  // namespace
}  // namespace farblock
