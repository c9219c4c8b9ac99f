// Reading the values of flags and of a configuration file's keys.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/result.h"

namespace farblock::service {

// Errors, of all below: kInvalidArgument, in one line that shows the right form.

Result<std::uint64_t> read_count(std::string_view text, std::uint64_t least, std::uint64_t most);
Result<std::uint64_t> read_size(std::string_view text, std::uint64_t least, std::uint64_t most);
/// The index of `text`, in any letter case, among `words`, which are in lower case.
Result<std::size_t> read_choice(std::string_view text, const std::vector<std::string>& words);
/// A socket's permissions, in octal: 660, 0660 or 0o660.
Result<std::uint32_t> read_mode(std::string_view text);

}  // namespace farblock::service
