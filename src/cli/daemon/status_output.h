// The text form of `farblock status`.
#pragma once

#include <vector>

#include "cli/output.h"

namespace farblock::cli {

/// Prints the entries of `farblock status --json` as text.
void print_daemons(const std::vector<Json>& daemons);

}  // namespace farblock::cli
