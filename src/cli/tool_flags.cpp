#include "cli/tool_flags.h"

#include <csignal>
#include <cstdio>

#include "service/config/keys.h"
#include "service/config/process_settings.h"
#include "service/log/log_text.h"

namespace farblock::cli {

QueryFlags& add_query_flags(Command& command, const char* address_help) {
  auto& flags = command.keep<QueryFlags>();
  command.argument("ADDRESS", flags.address, address_help).required();
  command.toggle("json", flags.json, "Print JSON");
  add_connection_flags(command, flags.disk);
  return flags;
}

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

const std::atomic<bool>* catch_stop_signals(int how) {
  static std::atomic<bool> caught = false;
  struct sigaction action {};
  action.sa_handler = [](int) { caught = true; };
  action.sa_flags = SA_RESTART | how;
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
  return &caught;
}

LogCallback log_to_standard_error(bool verbose) {
  return [verbose](LogLevel level, std::string_view line) {
    if (level < LogLevel::kWarning && !verbose) return;
    std::fprintf(stderr, "farblock: %s%s\n", level >= LogLevel::kWarning ? "warning: " : "",
                 service::one_line(line).c_str());
  };
}

}  // namespace farblock::cli
