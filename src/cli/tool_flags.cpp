// The flags and the log that the disk and fabric tools share.
#include "cli/tool_flags.h"

#include <cstdio>

#include "service/config/keys.h"
#include "service/config/process_settings.h"
#include "service/log/log_text.h"

namespace farblock::cli {

void add_key_flag(Command& command, std::optional<Key>& into) {
  command.typed("key-file", into, "PATH", "The key that both sides hold, made by `farblock keygen`",
                service::read_key);
}

void add_connection_flags(Command& command, DiskOptions& into) {
  into.log = log_to_standard_error();
  add_key_flag(command, into.key);
  command.seconds("control-timeout", into.control_timeout,
                  "For connecting and for each control step (5)");
  service::declare_rdma_settings(command, into.fabric);
}

void add_io_flags(Command& command, DiskOptions& into) {
  command.toggle("force", into.force, "Take the volume from its present writer");
  command.seconds("io-timeout", into.io_timeout,
                  "How long a request waits, through reconnects; 0 for ever (30)", Zero::kAllowed);
}

LogCallback log_to_standard_error(bool verbose) {
  return [verbose](LogLevel level, std::string_view line) {
    if (level < LogLevel::kWarning && !verbose) return;
    std::fprintf(stderr, "farblock: %s%s\n", level >= LogLevel::kWarning ? "warning: " : "",
                 service::one_line(line).c_str());
  };
}

}  // namespace farblock::cli
