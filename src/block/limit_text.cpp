#include "block/limit_text.h"

#include <charconv>

#include "os/error.h"
#include "os/text/units.h"

namespace farblock::block {

Result<std::uint64_t> parse_iops(const Scalar& value) {
  constexpr std::uint64_t kMaxIops = 1'000'000'000;
  const std::string text = farblock::to_text(value);
  std::uint64_t iops = to_whole_number(value).value_or(0);
  if (std::holds_alternative<std::string>(value)) {
    const char* const end = text.data() + text.size();
    if (std::from_chars(text.data(), end, iops).ptr != end) iops = 0;
  }
  if (iops != 0 && iops <= kMaxIops) return iops;
  return fail(Errc::kInvalidArgument,
              "'{}' is not a limit of IOPS; give a whole number from 1 to {}, such as 5000, or "
              "leave iops out for no limit",
              printable(text, 64), kMaxIops);
}

Result<std::uint64_t> parse_bandwidth(const Scalar& value) {
  // A smaller number has most likely lost its unit, and would make the disk seem dead.
  constexpr std::uint64_t kMinBytesPerSecond = 4 * kKiB;
  const std::string text = farblock::to_text(value);
  const bool has_suffix = text.ends_with("/s");
  auto rate = has_suffix ? parse_size(text.substr(0, text.size() - 2)) : to_size(value);
  if (!rate) return fail(rate.error(), "bandwidth is in bytes a second");
  if (*rate >= kMinBytesPerSecond) return rate;
  return fail(Errc::kInvalidArgument,
              "a bandwidth of {} bytes a second is too low; give 4KiB or more, such as 200MiB, or "
              "leave bandwidth out for no limit",
              *rate);
}

std::string to_text(const Limits& limits) {
  std::string text = limits.iops == 0 ? "" : fmt::format("{} IOPS", limits.iops);
  if (limits.bytes_per_second == 0) return text.empty() ? "none" : text;
  return fmt::format("{}{}{}/s", text, text.empty() ? "" : " and ",
                     format_size(limits.bytes_per_second));
}

}  // namespace farblock::block
