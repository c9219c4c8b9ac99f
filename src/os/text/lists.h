// Words and lists as people write them.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <vector>

#include "os/bytes.h"

namespace farblock {

inline std::string join(const std::vector<std::string>& words, std::string_view separator) {
  return fmt::to_string(fmt::join(words, separator));
}

/// One text for each element of `range`, by a member or a function.
template <typename Range, typename Text>
std::vector<std::string> texts_of(const Range& range, Text text) {
  std::vector<std::string> texts(range.size());
  std::ranges::transform(range, texts.begin(), text);
  return texts;
}

inline std::string lower_case(std::string_view text) {
  std::string lower;
  for (const unsigned char letter : text) lower += static_cast<char>(std::tolower(letter));
  return lower;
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

inline std::string to_hex(Bytes bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", std::to_integer<int>(byte));
  return text;
}

}  // namespace farblock
