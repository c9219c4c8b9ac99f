#include "target/nvmf/proof_line.h"

#include "support/testing.h"

namespace farblock::target::nvmf {
namespace {

// A command's id has its connection's number in the tens.
ProofLine line_of(std::initializer_list<std::uint16_t> command_ids) {
  ProofLine line;
  for (const std::uint16_t id : command_ids) line.add({{0, id / 10U}, {.id = id}, {}});
  return line;
}

std::vector<unsigned> take_all(ProofLine& line) {
  std::vector<unsigned> command_ids;
  for (; const auto item = line.begin_next(); line.finish()) {
    command_ids.push_back(item->command.id);
  }
  return command_ids;
}

TEST(ProofLine, connections_take_turns_and_each_keeps_its_order) {
  ProofLine line = line_of({11, 12, 13, 21, 31, 22});
  EXPECT_EQ(take_all(line), (std::vector<unsigned>{11, 21, 31, 12, 22, 13}));
}

TEST(ProofLine, a_connection_that_goes_loses_its_commands_and_lets_no_other_in_early) {
  ProofLine line = line_of({11, 12, 21, 31});
  ASSERT_TRUE(line.begin_next());
  line.remove({0, 1});
  line.remove({0, 2});
  line.remove({0, 4});
  EXPECT_FALSE(line.begin_next());
  line.finish();
  EXPECT_EQ(take_all(line), std::vector<unsigned>{31});
}

}  // namespace
}  // namespace farblock::target::nvmf
