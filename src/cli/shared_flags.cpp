// Flags and logging that several commands have in common.
#include "cli/shared_flags.h"

#include <cstdio>

namespace farblock::cli {

void add_rdma_flags(Command command, fabric::DomainOptions& into) {
  command.group("RDMA");
  command.text("-d,--device", into.device, "DEVICE",
               "An RDMA device's name or PCI address (the one that reaches the address)");
  command.count("--traffic-class", into.traffic_class, "On RoCE, 0 to 255");
  command.count("--service-level", into.service_level, "On InfiniBand, 0 to 15", 0, 15);
  command.flag("--shared-receive-queue", into.shared_receive_queue,
               "Let a worker's connections share one pool of receive buffers");
  command.group("Options");
}

LogCallback log_to_standard_error(bool verbose) {
  return [verbose](LogLevel level, std::string_view line) {
    if (level < LogLevel::kWarning && !verbose) return;
    std::fprintf(stderr, "farblock: %s%.*s\n", level >= LogLevel::kWarning ? "warning: " : "",
                 static_cast<int>(line.size()), line.data());
  };
}

}  // namespace farblock::cli
