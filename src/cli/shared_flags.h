// Flags and logging that several commands have in common.
#pragma once

#include "cli/parser.h"
#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "service/config/setting.h"

namespace farblock::cli {

using OnValue = std::function<Result<>(const service::Setting&, const service::Value&)>;

/// One flag for each setting.
void add_flags(Command command, const service::Table& table, const OnValue& on_value);

/// --key-file.
void add_key_flag(Command command, std::optional<Key>& into);

/// -d/--device, --traffic-class, --service-level, --ack-timeout and --shared-receive-queue, under a
/// heading of their own.
void add_rdma_flags(Command command, fabric::DomainOptions& into);

/// For a tool: prints warnings and errors on standard error, and with `verbose` all else too.
LogCallback log_to_standard_error(bool verbose = false);

}  // namespace farblock::cli
