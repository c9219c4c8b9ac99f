// Reading a configuration file. The only way to toml++, which is slow to compile.
#pragma once

#include <string>
#include <vector>

#include "service/config/setting.h"

namespace farblock::service {

/// The file's keys in the order of their lines, with no regard to their meaning.
/// Errors: kInvalidArgument, with the file and the line, if it is not TOML; a failed read's own.
Result<std::vector<Entry>> read_config_file(const std::string& path);

}  // namespace farblock::service
