#include "os/text/units.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>

#include "os/error.h"

namespace farblock {
namespace {

constexpr std::string_view kPrefixes = "KMGTPE";
constexpr std::size_t kMaxDigits = 19;  // Fits 64 bits, and 128 after any unit.

constexpr auto kMillisecondsOfUnit = std::to_array<std::pair<std::string_view, double>>(
    {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}});
/// Ten years: far from where a sum of nanoseconds overflows.
constexpr double kMaxMilliseconds = 10 * 365 * 24 * 3600e3;

Failure bad_size(std::string_view text, std::string_view why) {
  return fail(Errc::kInvalidArgument, "'{}' {}; write a size as 4096, 4k, 4KiB or 1GiB",
              printable(text), why);
}

}  // namespace

Result<std::uint64_t> parse_size(std::string_view text) {
  std::string rest(text);
  std::ranges::transform(rest, rest.begin(), [](unsigned char each) { return std::toupper(each); });
  const std::size_t number_end = std::min(rest.find_first_not_of("0123456789."), rest.size());
  std::string digits = rest.substr(0, number_end);
  rest.erase(0, rest.find_first_not_of(' ', number_end));

  std::size_t decimals = 0;
  if (const std::size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    decimals = digits.size() - point;
  }
  if (digits.empty() || digits.find('.') != std::string::npos)
    return bad_size(text, "is not a size");
  if (digits.size() > kMaxDigits) return bad_size(text, "is too large");

  std::size_t shift = 0;
  if (!rest.empty() && rest != "B") {
    const std::size_t prefix = kPrefixes.find(rest.front());
    rest.erase(0, 1);
    if (prefix != std::string_view::npos && rest == "B") {
      return bad_size(text, "could count in thousands or in units of 1024");
    }
    if (prefix == std::string_view::npos || !(rest.empty() || rest == "I" || rest == "IB")) {
      return bad_size(text, "has an unknown unit");
    }
    shift = 10 * (prefix + 1);
  }

  __uint128_t size = __uint128_t{std::stoull(digits)} << shift;
  for (; decimals > 0; --decimals, size /= 10) {
    if (size % 10 != 0) return bad_size(text, "is not a whole number of bytes");
  }
  if (size > std::numeric_limits<std::int64_t>::max()) return bad_size(text, "is too large");
  return static_cast<std::uint64_t>(size);
}

std::string format_size(std::uint64_t size_bytes) {
  if (size_bytes < kKiB) return fmt::format("{} bytes", size_bytes);
  double value = static_cast<double>(size_bytes) / kKiB;
  std::size_t prefix = 0;
  for (; value >= kKiB; value /= kKiB) ++prefix;
  return fmt::format("{:.4g} {}iB", value, kPrefixes[prefix]);
}

std::optional<std::chrono::milliseconds> to_milliseconds(double count, bool allow_zero) {
  if (count == 0 && allow_zero) return std::chrono::milliseconds(0);
  if (!(count > 0) || count > kMaxMilliseconds) return std::nullopt;
  return std::chrono::milliseconds(std::max(1L, std::lround(count)));
}

Result<std::chrono::milliseconds> parse_duration(std::string_view text, bool allow_zero) {
  double number = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string_view unit = text.substr(end - text.data());
  if (unit.size() > 1 && unit.front() == ' ') unit.remove_prefix(1);
  for (const auto& [name, factor] : kMillisecondsOfUnit) {
    if (problem != std::errc() || name != unit) continue;
    if (const auto time = to_milliseconds(number * factor, allow_zero)) return *time;
  }
  return fail(Errc::kInvalidArgument,
              "'{}' is not a number of seconds{}, such as 5 or 0.5, or a time such as 500ms, 30s "
              "or 2m",
              printable(text), allow_zero ? "" : " above zero");
}

}  // namespace farblock
