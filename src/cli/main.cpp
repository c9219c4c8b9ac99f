// The `farblock` program.
#include <csignal>
#include <cstdio>

#include "cli/commands.h"
#include "os/mapping.h"

namespace farblock::cli {
namespace {

void add_commands(Command program) {
  // Daemons.
  add_target(program);
  add_bridge(program);

  // Tools for disks.
  add_info(program);
  add_copy(program);
  add_bench(program);

  // Tools for the fabric.
  add_perf(program);
  add_doctor(program);
}

}  // namespace
}  // namespace farblock::cli

int main(int argc, char** argv) {
  // A closed pipe or a file-size limit is an error to report, as any other.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (auto guarded = farblock::os::install_bus_guard(); !guarded) {
    std::fprintf(stderr, "farblock: %s\n", guarded.error().message.c_str());
    return 1;
  }
  return farblock::cli::run_program(argc, argv, farblock::cli::add_commands);
}
