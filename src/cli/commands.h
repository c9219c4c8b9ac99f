// The commands of `farblock`. main.cpp lists them in the order of the help.
#pragma once

#include "cli/parser.h"

namespace farblock::cli {

// In daemon/.
void add_target(Command& program);
void add_bridge(Command& program);
void add_status(Command& program);
void add_reload(Command& program);
void add_keygen(Command& program);
void add_nvme_secrets(Command& program);

// In disk/.
void add_list(Command& program);
void add_info(Command& program);
void add_create(Command& program);
void add_snapshot(Command& program);
void add_delete(Command& program);
void add_resize(Command& program);
void add_copy(Command& program);
void add_bench(Command& program);

// In fabric/.
void add_perf(Command& program);
void add_doctor(Command& program);

}  // namespace farblock::cli
