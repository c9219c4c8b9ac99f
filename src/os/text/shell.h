// Quoting for the commands that messages suggest.
#pragma once

#include <string>
#include <string_view>

namespace farblock::os {

/// Quotes `word`, if necessary, so that a shell reads it as one word. The result is one line.
std::string shell_word(std::string_view word);

}  // namespace farblock::os
