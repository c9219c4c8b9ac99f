// Reads a configuration file. Only its .cpp file includes toml++, which is slow to compile.
#pragma once

#include <string>
#include <vector>

#include "service/config/value.h"

namespace farblock::service {

/// Returns the file's entries in the order of their lines. It does not check their names.
/// Errors: kInvalidArgument, with the file and the line, if it is not TOML; those of reading it.
Result<std::vector<Entry>> read_config_file(const std::string& path);

}  // namespace farblock::service
