// The commands of `farblock`. Each has a file of its own, and main.cpp lists them.
#pragma once

#include "cli/parser.h"

namespace farblock::cli {

// Daemons.
void add_target(Command program);
void add_bridge(Command program);

// Tools for disks.

// Tools for the fabric.
void add_perf(Command program);
void add_doctor(Command program);

}  // namespace farblock::cli
