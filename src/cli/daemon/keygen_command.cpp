// `farblock keygen`.
#include "cli/commands.h"
#include "farblock/key.h"

namespace farblock::cli {

void add_keygen(Command& program) {
  Command& command = program.subcommand("keygen", "Write a new key file");
  auto& path = command.keep<std::string>();
  command.argument("PATH", path, "The file, which must not exist; only you can read it").required();
  command.footer = "Give the target and its clients each a copy, with --key-file PATH.";
  command.action = [&path]() -> Result<> {
    if (path == "-") {
      return fail(Errc::kInvalidArgument, "a key is never printed; give the path of a new file");
    }
    FARBLOCK_TRY(Key::generate(path));
    return {};
  };
}

}  // namespace farblock::cli
