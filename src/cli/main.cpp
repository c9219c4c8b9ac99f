// The `farblock` program.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "cli/commands.h"
#include "fabric/setup/providers.h"
#include "os/memory/mapping.h"
#include "os/process/core_dumps.h"

namespace farblock::cli {
namespace {

Command declare_program() {
  Command program{{}, "farblock", "Remote disks at close to the speed of the link"};
  for (const auto add : {add_target, add_bridge, add_status, add_reload, add_keygen,
                         add_nvme_secrets, add_list, add_info, add_create, add_snapshot, add_delete,
                         add_resize, add_copy, add_bench, add_perf, add_doctor}) {
    add(program);
  }
  return program;
}

// A volume's file must never get the number of a standard stream that was closed, or the log would
// be written into it. /dev/null is opened in the wrong direction, so that using it still fails.
bool reserve_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) >= 0) continue;
    if (open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY) != fd) return false;
  }
  return true;
}

}  // namespace
}  // namespace farblock::cli

int main(int argc, char** argv) {
  if (!farblock::cli::reserve_standard_streams()) {
    std::fputs("farblock: a standard stream is closed, and /dev/null cannot be opened\n", stderr);
    return 1;
  }
  setenv("UCX_LOG_FILE", farblock::fabric::kUcxLogWhileLoading, 0);  // While there is one thread.
  farblock::os::keep_memory_out_of_core_dumps();
  // A closed pipe or a file-size limit should be reported as an error, not end the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (auto guarded = farblock::os::install_bus_guard(); !guarded) {
    std::fprintf(stderr, "farblock: %s\n", guarded.error().message.c_str());
    return 1;
  }
  return farblock::cli::run_program(farblock::cli::declare_program(), argc, argv);
}
