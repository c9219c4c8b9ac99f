// The text form of `farblock status`.
#pragma once

#include <vector>

#include "cli/output.h"

namespace farblock::cli {

/// Takes the entries of the JSON form.
void print_daemons(const std::vector<Json>& daemons);

}  // namespace farblock::cli
