// The state file's format, old and new.
#include "export/state_file.h"

#include <fstream>
#include <sstream>

#include "rig.h"

namespace farblock::test {
namespace {

// As release 0.1.0 wrote it: generation 7, 2 failed syncs, claimed by "vm (key a)".
constexpr std::string_view kVersion1File{
    "FBKSTATE\1\0\0\0\1\0\x0a\0\7\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0vm (key a)", 42};

TEST(StateFile, one_of_the_last_release_keeps_its_meaning) {
  const Scratch scratch;
  std::ofstream(scratch.path("state")) << kVersion1File;
  exports::StateFile file(scratch.path("state"));
  file.reserve();
  EXPECT_EQ(must(file.load()), (exports::VolumeState{7, 2, true, "vm (key a)"}));
}

TEST(StateFile, a_note_is_kept_after_all_that_the_last_release_reads) {
  const Scratch scratch;
  const exports::VolumeState state{7, 2, true, "vm (key a)", std::string("a\0b", 3)};
  ASSERT_OK(exports::StateFile(scratch.path("state")).save(state));
  EXPECT_EQ(must(exports::StateFile(scratch.path("state")).load()), state);
  std::ostringstream content;
  content << std::ifstream(scratch.path("state")).rdbuf();
  EXPECT_TRUE(content.str().starts_with(kVersion1File));
}

}  // namespace
}  // namespace farblock::test
