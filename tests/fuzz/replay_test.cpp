// Runs each fuzz target over its seeds and past findings, which are in corpus/, and random input.
#include <filesystem>
#include <fstream>

#include "fuzz/targets.h"
#include "support/testing.h"

namespace farblock::fuzz {
namespace {

constexpr std::uint64_t kRandomInputs = 50;

class Replay : public ::testing::TestWithParam<std::size_t> {
 protected:
  void run(Bytes bytes) const {
    Input input(bytes);
    target_.run(input);
  }

  const Target& target_ = targets()[GetParam()];
};

TEST_P(Replay, no_input_breaks_a_rule_and_some_get_deep) {
  reached().clear();
  for (const auto& file :
       std::filesystem::directory_iterator(std::filesystem::path(CORPUS) / target_.name)) {
    std::ifstream stream(file.path(), std::ios::binary);
    run(bytes_of_text(std::string(std::istreambuf_iterator<char>(stream), {})));
  }
  for (std::uint64_t seed = 0; seed < kRandomInputs; ++seed) run(test::random_bytes(400, seed));
  for (const std::string_view goal : target_.goals) EXPECT_TRUE(reached().contains(goal)) << goal;
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Replay, ::testing::Range<std::size_t>(0, targets().size()),
                         [](const auto& each) { return std::string(targets()[each.param].name); });

}  // namespace
}  // namespace farblock::fuzz
