// Runs the programs of examples/disk against a target.
#include <cstdio>
#include <cstdlib>

#include "rig.h"

namespace farblock::test {
namespace {

// What the command printed, after it has exited with 0.
std::string output_of(const std::string& command) {
  const char* emulator = std::getenv("FARBLOCK_EMULATOR");
  const std::string whole = fmt::format("{} {}", emulator == nullptr ? "" : emulator, command);
  std::FILE* pipe = popen(whole.c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string output(256, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  EXPECT_EQ(pclose(pipe), 0) << command;
  return output;
}

using Examples = OnEachTransport;
ON_EACH_TRANSPORT(Examples);

TEST_P(Examples, one_finds_what_the_other_wrote) {
  serve(GetParam(), "file");
  ASSERT_OK(open().write(kVolumeBytes - 512, Data(512, std::byte{1})));
  EXPECT_EQ(output_of(fmt::format("'{}' '{}' hello", BLOCKING_EXAMPLE, address())),
            "read back: hello\n");
  EXPECT_EQ(output_of(fmt::format("'{}' '{}'", EPOLL_EXAMPLE, address())),
            "517 bytes are not zero\n");
}

}  // namespace
}  // namespace farblock::test
