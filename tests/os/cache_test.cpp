// The copy that goes past the caches.
#include "os/memory/cache.h"

#include <algorithm>

#include "os/memory/mapping.h"
#include "support/testing.h"

namespace farblock::os {
namespace {

TEST(Cache, a_cold_copy_of_any_size_and_alignment_spares_its_neighbours) {
  const std::vector<std::byte> noise = test::random_bytes(5000, 1);
  for (const std::size_t at : {0, 1, 16, 64}) {
    for (const std::size_t size_bytes : {0, 1, 63, 64, 80, 512, 4096}) {
      const Mapping memory = test::must(Mapping::anonymous(8192));
      const auto source = std::span(noise).subspan(3, size_bytes);
      std::vector<std::byte> expected(memory.size());
      std::ranges::copy(source, expected.data() + at);
      copy_to_cold(memory.data() + at, source);
      EXPECT_TRUE(std::ranges::equal(memory.bytes(), expected)) << at << " " << size_bytes;
    }
  }
}

}  // namespace
}  // namespace farblock::os
