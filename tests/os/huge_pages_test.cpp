// back_with_huge_pages(), on the memory that a client shares.
#include "os/memory/huge_pages.h"

#include <unistd.h>

#include "os/memory/mapping.h"
#include "os/text/units.h"
#include "support/testing.h"

namespace farblock::os {
namespace {

// Whether the system has a huge page to give is not ours to assert.
TEST(HugePages, leave_the_memory_shared_and_its_content_as_it_was) {
  const auto memory = test::must(SealedMemory::create("test", 4 * kMiB + page_bytes()));
  memory.mapping.data()[3 * kMiB] = std::byte{1};

  back_with_huge_pages(memory.mapping.bytes());

  EXPECT_EQ(memory.mapping.data()[0], std::byte{0});
  EXPECT_EQ(memory.mapping.data()[3 * kMiB], std::byte{1});
  memory.mapping.data()[kMiB] = std::byte{2};
  std::byte in_file{};
  ASSERT_EQ(pread(memory.fd.get(), &in_file, 1, kMiB), 1);
  EXPECT_EQ(in_file, std::byte{2});
}

}  // namespace
}  // namespace farblock::os
