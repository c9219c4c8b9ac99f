// Tells printable UTF-8 from other bytes.
#pragma once

#include <array>
#include <bit>
#include <string_view>

namespace farblock {

/// Controls, the line and paragraph separators, and what changes the direction of writing.
inline bool is_control_point(char32_t point) {
  return point < 0x20 || (point >= 0x7f && point < 0xa0) || (point >= 0x2028 && point <= 0x202e) ||
         (point >= 0x2066 && point <= 0x2069);
}

/// Returns the length of the first character of `text`, or 0 if it is malformed or a control.
inline std::size_t printable_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  const std::size_t length = std::countl_one(first);
  if (length == 0) return is_control_point(first) ? 0 : 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t point = first & (0x7fU >> length);
  for (const unsigned char next : text.substr(1, length - 1)) {
    if ((next & 0xc0U) != 0x80) return 0;
    point = point << 6U | (next & 0x3fU);
  }
  constexpr std::array<char32_t, 5> kMinCodePoint = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = point >= 0xd800 && point < 0xe000;
  return point < kMinCodePoint[length] || point > 0x10ffff || is_surrogate ||
                 is_control_point(point)
             ? 0
             : length;
}

}  // namespace farblock
