// Parses the command line. Only its .cpp file includes CLI11, which is slow to compile.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "service/config/setting_table.h"

namespace farblock::cli {

using service::Value;
using service::Zero;

/// A command. Its settings are its flags and positional arguments.
///
///   auto& flags = command.keep<Flags>();
///   command.count("depth", flags.depth, "Requests in flight (32)", 1, 1024);
///   command.action = [&flags] { return bench(flags); };
struct Command : service::SettingTable {
  std::string name;
  std::string summary;
  std::string footer;  ///< Shown at the end of the help.
  /// Runs the command. An error is printed in one line. The exit status is then 2 for
  /// kInvalidArgument, which stands for wrong usage, and 1 for any other code.
  std::function<Result<>()> action;
  std::list<Command> subcommands;
  std::vector<std::shared_ptr<void>> variables;

  Command& subcommand(const char* word, const char* description) {
    return subcommands.emplace_back(Command{{}, word, description});
  }

  /// Makes a variable for flags, which lives as long as the command.
  template <typename T>
  T& keep() {
    return *static_cast<T*>(variables.emplace_back(std::make_shared<T>()).get());
  }
};

/// Parses the arguments, runs the subcommand that they name, and returns the exit status.
int run_program(const Command& program, int argc, char** argv);

}  // namespace farblock::cli
