// Suggesting the flag, command or key that a user meant to type.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace farblock {

/// The one of `words` that `typed` most likely stands for; nothing if all are far off. Near are a
/// slip in up to a third of the letters, the start of a word ("verb" for "verbose"), and a part
/// between dashes ("timeout" for "io-timeout"). Letter case, and '_' for '-', do not count.
std::optional<std::string> nearest_word(std::string_view typed,
                                        const std::vector<std::string>& words);

}  // namespace farblock
