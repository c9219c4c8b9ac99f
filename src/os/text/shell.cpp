#include "os/text/shell.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace farblock::os {

std::string shell_word(std::string_view word) {
  const auto is_plain = [](unsigned char letter) {
    return (letter < 0x80 && std::isalnum(letter) != 0) ||
           std::string_view("%+,-./:=@_").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7f; };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  // $'...' has escapes. None is \', which would end the word in a shell without that form.
  const bool escaped = std::ranges::any_of(word, is_control);
  std::string quoted = escaped ? "$'" : "'";
  for (const char letter : word) {
    if (escaped && !is_plain(letter)) {
      quoted += fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
    } else {
      quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
    }
  }
  return quoted + "'";
}

}  // namespace farblock::os
