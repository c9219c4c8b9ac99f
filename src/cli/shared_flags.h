// Flags and logging that several commands have in common.
#pragma once

#include "cli/parser.h"
#include "farblock/fabric_memory.h"

namespace farblock::cli {

/// -d/--device, --traffic-class, --service-level and --shared-receive-queue, under a heading of
/// their own.
void add_rdma_flags(Command command, fabric::DomainOptions& into);

/// For a tool: prints warnings and errors on standard error, and with `verbose` all else too.
LogCallback log_to_standard_error(bool verbose = false);

}  // namespace farblock::cli
