// The translation of the NVM command set.
#include "protocol/nvme/nvm_command.h"

#include "support/testing.h"

namespace farblock::nvme {
namespace {

Command on_blocks(std::uint8_t opcode, std::uint64_t first, std::uint32_t dword12,
                  std::uint32_t data_bytes = 0) {
  return {.opcode = opcode,
          .nsid = 1,
          .sgl = {0, std::uint64_t{Sgl::kTransport} << 56 | data_bytes},
          .cdw10 = static_cast<std::uint32_t>(first),
          .cdw11 = static_cast<std::uint32_t>(first >> 32),
          .cdw12 = dword12};
}

TEST(NvmCommand, a_write_has_its_range_in_bytes_and_data_of_that_length) {
  const BlockOperation write = decode(on_blocks(0x01, 1ULL << 32, 1 << 30 | 1, 8192), {}, 12);
  EXPECT_EQ(write.status, Status::kSuccess);
  EXPECT_EQ(write.operation, block::Op::kWrite);
  EXPECT_EQ(write.offset_bytes, 1ULL << 44);
  EXPECT_EQ(write.length_bytes, 8192U);
  EXPECT_TRUE(write.force_unit_access);
  EXPECT_EQ(decode(on_blocks(0x01, 0, 1, 4096), {}, 12).status, Status{0x400f});
}

TEST(NvmCommand, neither_an_offset_nor_a_length_wraps_around) {
  EXPECT_EQ(decode(on_blocks(0x02, 1ULL << 55, 0, 512), {}, 9).status, Status{0x4080});
  EXPECT_EQ(decode(on_blocks(0x02, 0, 0xffff, 0), {}, 16).status, Status{0x400f});
  const BlockOperation zeroes = decode(on_blocks(0x08, 0, 1 << 25 | 0xffff), {}, 16);
  EXPECT_EQ(zeroes.length_bytes, 1ULL << 32);
  EXPECT_TRUE(zeroes.unmap);
}

TEST(NvmCommand, only_a_flush_may_name_all_namespaces) {
  for (const std::uint8_t opcode : {0x00, 0x08}) {
    Command command = on_blocks(opcode, 0, 0);
    command.nsid = 0xffffffff;
    EXPECT_EQ(decode(command, {}, 9).status, opcode == 0 ? Status::kSuccess : Status{0x400b});
  }
}

}  // namespace
}  // namespace farblock::nvme
