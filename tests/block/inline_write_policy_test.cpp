// Which writes travel in their requests.
#include "initiator/native/inline_write_policy.h"

#include <gtest/gtest.h>

namespace farblock::initiator::native {
namespace {

constexpr std::size_t kInlineBytes = 4096;

// How many writes are inlined, of `count` that are started together on an empty queue.
std::size_t inlined_of_burst(InlineWritePolicy& policy, std::size_t count) {
  std::size_t inlined = 0;
  for (std::size_t depth = 1; depth <= count; ++depth) {
    if (policy.inlines(kInlineBytes, depth)) ++inlined;
  }
  return inlined;
}

TEST(InlineWritePolicy, without_one_sided_reads_every_write_that_fits_is_inlined) {
  for (const bool uses_device : {false, true}) {
    InlineWritePolicy policy({.inline_bytes = kInlineBytes, .one_sided = false}, uses_device);
    EXPECT_EQ(inlined_of_burst(policy, 1024), 1024U);
    EXPECT_FALSE(policy.inlines(kInlineBytes + 1, 1));
  }
}

TEST(InlineWritePolicy, on_shared_memory_none_is) {
  InlineWritePolicy policy({.inline_bytes = kInlineBytes, .one_sided = true}, false);
  EXPECT_FALSE(policy.inlines(512, 1));
}

TEST(InlineWritePolicy, on_rdma_writes_are_inlined_only_while_the_queue_stays_shallow) {
  InlineWritePolicy policy({.inline_bytes = kInlineBytes, .one_sided = true}, true);
  EXPECT_FALSE(policy.inlines(kInlineBytes + 1, 1));
  EXPECT_EQ(inlined_of_burst(policy, 4), 4U);
  EXPECT_EQ(inlined_of_burst(policy, 32), 4U);
  EXPECT_EQ(inlined_of_burst(policy, 32), 0U);
  EXPECT_EQ(inlined_of_burst(policy, 4), 0U);
  EXPECT_EQ(inlined_of_burst(policy, 4), 4U);
}

}  // namespace
}  // namespace farblock::initiator::native
