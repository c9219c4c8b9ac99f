// Loads pre-shared keys from the files that settings name, and keeps keys out of messages.
#pragma once

#include <string>
#include <string_view>

#include "farblock/key.h"
#include "service/config/value.h"

namespace farblock::service {

Result<Key> read_key(const Value& value);

/// Loads [NAME=]PATH. The default name is the file's, without its folder and extension.
Result<NamedKey> read_named_key(const Value& value);

/// Returns `message` with everything hidden that looks like a key or half of one. A message may
/// quote what a user wrote, and a user may paste a key anywhere.
std::string without_keys(std::string_view message);

}  // namespace farblock::service
