// Lists as people write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace farblock {

inline std::string join(const std::vector<std::string>& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) {
    if (&word != words.data()) text += separator;
    text += word;
  }
  return text;
}

/// Doubles each comma, so that split_at_commas() and QEMU's options keep `text` in one part.
inline std::string escape_commas(std::string_view text) {
  std::string escaped;
  for (const char letter : text) escaped.append(letter == ',' ? 2 : 1, letter);
  return escaped;
}

/// Returns at least one part. Two commas in a row stand for one comma within a part.
inline std::vector<std::string> split_at_commas(std::string_view text) {
  std::vector<std::string> parts(1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != ',') {
      parts.back() += text[i];
    } else if (text.substr(i).starts_with(",,")) {
      parts.back() += text[i++];
    } else {
      parts.emplace_back();
    }
  }
  return parts;
}

}  // namespace farblock
