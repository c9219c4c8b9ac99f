// Keys as users give them, and the rule on listening without one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/key.h"
#include "farblock/result.h"
#include "service/config/setting.h"

namespace farblock::service {

/// Loads the file that the value names.
Setting::Take store_key(std::optional<Key>& into);

/// Loads [NAME=]PATH. The name is by default the file's, without its folder and extension.
Result<NamedKey> read_named_key(const Value& value);

/// Whether other machines may reach a listener on `address`. May block on the name service.
Result<bool> is_exposed(const std::string& address);

/// For a listener with no key and no --insecure.
/// Errors: kInvalidArgument if it is exposed, with both ways out, as flags or as a file's keys.
Result<> refuse_exposed(const std::string& address, bool in_file = false);

/// Logs what keys do and do not protect on `addresses`, or that anyone can get in.
void log_protection(const std::vector<std::string>& addresses, bool keyed, const LogCallback& sink);

/// `message` with all hidden that looks like a key or half of one. A message may quote what a user
/// wrote, and a user may paste a key anywhere.
std::string without_keys(std::string_view message);

}  // namespace farblock::service
