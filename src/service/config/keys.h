// Loads pre-shared keys from the files that settings name, and keeps keys out of messages.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/key.h"
#include "service/config/value.h"
#include "target/access_config.h"

namespace farblock::service {

struct KeyFile {
  NamedKey named;
  std::string path;
  std::filesystem::file_time_type modified;
};

Result<Key> read_key(const Value& value);

/// Loads [NAME=]PATH. The default name is the file's, without its folder and extension.
Result<KeyFile> read_named_key(const Value& value);

/// The keys whose name has several. The newest of a name is the one whose file was written last, or
/// of several such the one that is given last.
std::vector<target::RotatingKey> find_rotating_keys(std::vector<KeyFile> files);

/// Returns `message` with everything hidden that looks like a key or half of one. A message may
/// quote what a user wrote, and a user may paste a key anywhere.
std::string without_keys(std::string_view message);

}  // namespace farblock::service
