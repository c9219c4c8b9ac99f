// Counts, sizes, choices and modes.
#include "service/config/values.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "os/error.h"
#include "os/text/lists.h"
#include "os/text/units.h"

namespace farblock::service {
namespace {

template <typename T, typename... Base>
bool read_whole(std::string_view text, T& value, Base... base) {
  const auto [end, problem] =
      std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return problem == std::errc() && end == text.data() + text.size();
}

}  // namespace

Result<std::uint64_t> read_count(std::string_view text, std::uint64_t least, std::uint64_t most) {
  std::uint64_t value = 0;
  if (read_whole(text, value) && value >= least && value <= most) return value;
  return fail(Errc::kInvalidArgument, "'{}' is not a whole number from {} to {}", printable(text),
              least, most);
}

Result<std::uint64_t> read_size(std::string_view text, std::uint64_t least, std::uint64_t most) {
  auto size = parse_size(text);
  if (!size || (*size >= least && *size <= most)) return size;
  return fail(Errc::kInvalidArgument, "'{}' is not a size from {} to {}", printable(text),
              format_size(least), format_size(most));
}

Result<std::size_t> read_choice(std::string_view text, const std::vector<std::string>& words) {
  std::string lower;
  for (const unsigned char letter : text) lower += static_cast<char>(std::tolower(letter));
  const auto found = std::find(words.begin(), words.end(), lower);
  if (found != words.end()) return static_cast<std::size_t>(found - words.begin());
  return fail(Errc::kInvalidArgument, "'{}' is not one of {}", printable(text), join(words, ", "));
}

Result<std::uint32_t> read_mode(std::string_view text) {
  std::uint32_t mode = 0;
  const std::string_view digits = text.substr(text.starts_with("0o") ? 2 : 0);
  if (read_whole(digits, mode, 8) && mode <= 0777 && (mode & 0600) == 0600) return mode;
  return fail(Errc::kInvalidArgument,
              "'{}' is not an octal mode that lets the owner read and write, such as 0660",
              printable(text));
}

}  // namespace farblock::service
