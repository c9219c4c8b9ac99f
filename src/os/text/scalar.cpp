// A valid number is used as it is. The text parsers word the error for any other value.
#include "os/text/scalar.h"

#include <fmt/format.h>

#include <cmath>

#include "os/text/units.h"

namespace farblock {

std::string to_text(const Scalar& value) {
  return std::visit(
      []<typename T>(const T& held) {
        if constexpr (std::is_same_v<T, Octal>) {
          return fmt::format("0o{:o}", held.number);
        } else {
          return fmt::format("{}", held);
        }
      },
      value);
}

std::optional<std::uint64_t> to_whole_number(const Scalar& value) {
  constexpr double kMaxExact = 0x1p53;
  if (const auto* whole = std::get_if<std::int64_t>(&value); whole != nullptr && *whole >= 0)
    return *whole;
  const auto* real = std::get_if<double>(&value);
  if (real == nullptr || std::signbit(*real) || *real > kMaxExact || *real != std::floor(*real))
    return {};
  return static_cast<std::uint64_t>(*real);
}

Result<std::uint64_t> to_size(const Scalar& value) {
  const auto size_bytes = to_whole_number(value);
  return size_bytes ? *size_bytes : parse_size(to_text(value));
}

Result<std::chrono::milliseconds> to_duration(const Scalar& value, bool allow_zero) {
  const auto* real = std::get_if<double>(&value);
  const std::optional<double> seconds =
      real != nullptr ? *real : std::optional<double>(to_whole_number(value));
  const auto time = seconds ? to_milliseconds(*seconds * 1e3, allow_zero) : std::nullopt;
  return time ? *time : parse_duration(to_text(value), allow_zero);
}

}  // namespace farblock
