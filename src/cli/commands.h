// The commands of `farblock`. Each has a file of its own, and main.cpp lists them.
#pragma once

#include "cli/parser.h"

namespace farblock::cli {

// Daemons.
void add_target(Command program);
void add_bridge(Command program);
void add_status(Command program);
void add_reload(Command program);
void add_keygen(Command program);

// Tools for disks.
void add_list(Command program);
void add_info(Command program);
void add_resize(Command program);
void add_copy(Command program);
void add_bench(Command program);

// Tools for the fabric.
void add_perf(Command program);
void add_doctor(Command program);

}  // namespace farblock::cli
