// How bytes become numbers and damage.
#include "fuzz/input.h"

#include <algorithm>

namespace farblock::fuzz {

Bytes Input::bytes(std::size_t count) {
  const Bytes front = rest_.first(std::min(count, rest_.size()));
  rest_ = rest_.subspan(front.size());
  return front;
}

std::uint8_t Input::byte() { return take<std::uint8_t>(rest_).value_or(0); }

std::size_t Input::below(std::size_t bound) {
  std::size_t value = byte();
  if (bound > 256) value |= std::size_t{byte()} << 8;
  return value % bound;
}

std::uint64_t Input::odd_number(std::uint64_t anchor) {
  const std::uint8_t how = byte();
  const std::uint64_t nudge = static_cast<std::uint64_t>(how / 8 % 3) - 1;
  switch (how % 8) {
    case 0: return anchor + (flip() ? 1 : -1);
    case 1: return anchor + byte() - 128;
    case 2: return anchor ^ (std::uint64_t{1} << below(64));
    case 3:
    case 4: return (std::uint64_t{1} << below(13)) + nudge;  // As most tables' sizes are.
    case 5: return (how >= 128 ? UINT64_MAX : 1) * (std::uint64_t{1} << below(64)) + nudge;
    case 6: return nudge - anchor;
    default: return take<Le64>(rest_).value_or(0);
  }
}

void Input::damage(std::span<std::byte> bytes) {
  const std::size_t width = std::size_t{1} << below(4);
  if (bytes.size() < width) return;
  std::byte* const field =
      &bytes[width * below(std::min<std::size_t>(bytes.size() / width, 65536))];
  Le64 value = 0;
  std::memcpy(static_cast<void*>(&value), field, width);
  value = odd_number(value);
  std::memcpy(field, &value, width);
}

Buffer Input::usually(Buffer right) {
  if (!rarely()) return right;
  if (flip()) {
    right.resize(below(right.size() + 64));
  } else {
    damage(right);
  }
  return right;
}

}  // namespace farblock::fuzz
