// One value that a user gave. A command line has only text; a TOML file has the other types too.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "farblock/result.h"

namespace farblock {

/// An integer that was written as 0o660.
struct Octal {
  std::int64_t number;
};

using Scalar = std::variant<std::string, bool, std::int64_t, Octal, double>;

/// The value as a user would write it.
std::string to_text(const Scalar& value);
/// The value, if it is a decimal number that is whole and not negative.
std::optional<std::uint64_t> to_whole_number(const Scalar& value);

// A number counts bytes or seconds. Text and errors are as in parse_size() and parse_duration().
Result<std::uint64_t> to_size(const Scalar& value);
Result<std::chrono::milliseconds> to_duration(const Scalar& value, bool allow_zero);

}  // namespace farblock
