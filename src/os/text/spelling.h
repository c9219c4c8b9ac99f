// Suggests the flag, command or setting that a user meant to type.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace farblock {

/// Returns the word that is closest to `typed`, if any is close. It may differ in up to a third of
/// the letters, or `typed` may be its start ("verb" for "verbose") or one of its parts
/// between dashes ("timeout" for "io-timeout"). Letter case, and '_' for '-', do not count.
std::optional<std::string> nearest_word(std::string_view typed,
                                        const std::vector<std::string>& words);

}  // namespace farblock
