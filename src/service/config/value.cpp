#include "service/config/value.h"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "os/error.h"
#include "os/file.h"
#include "os/process/folders.h"
#include "os/text/lists.h"
#include "os/text/units.h"

namespace farblock::service {
namespace {

std::optional<std::uint64_t> parse_number(std::string_view text, int base) {
  std::uint64_t number = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  if (problem != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

Result<std::string> with_systemd_folder(const std::string& path) {
  const std::string first = path.substr(0, path.find('/'));
  for (const std::string name : {"CREDENTIALS_DIRECTORY", "RUNTIME_DIRECTORY", "STATE_DIRECTORY"}) {
    if (first != "$" + name && first != "${" + name + "}") continue;
    if (const auto folder = os::systemd_folder(name.c_str()))
      return *folder + path.substr(first.size());
    return fail(Errc::kInvalidArgument, "${} is not set; set it, as systemd does for a service",
                name);
  }
  return fail(Errc::kInvalidArgument,
              "'{}' is not expanded; write the path in full, or start it with "
              "$CREDENTIALS_DIRECTORY, $RUNTIME_DIRECTORY or $STATE_DIRECTORY",
              printable(first));
}

}  // namespace

Result<std::uint64_t> read_count(const Scalar& value, std::uint64_t min, std::uint64_t max) {
  const auto* const text = std::get_if<std::string>(&value);
  const auto count = text != nullptr ? parse_number(*text, 10) : to_whole_number(value);
  if (count && *count >= min && *count <= max) return *count;
  return fail(Errc::kInvalidArgument, "'{}' is not a whole number from {} to {}",
              printable(to_text(value)), min, max);
}

Result<std::uint64_t> read_size(const Scalar& value, std::uint64_t min, std::uint64_t max) {
  auto size = to_size(value);
  if (!size || (*size >= min && *size <= max)) return size;
  return fail(Errc::kInvalidArgument, "'{}' is not a size from {} to {}", printable(to_text(value)),
              format_size(min), format_size(max));
}

Result<std::size_t> read_choice(std::string_view text, const std::vector<std::string>& words) {
  const auto found = std::ranges::find(words, lower_case(text));
  if (found != words.end()) return static_cast<std::size_t>(found - words.begin());
  return fail(Errc::kInvalidArgument, "'{}' is not one of {}", printable(text), join(words, ", "));
}

Result<std::uint32_t> read_mode(const Value& value) {
  const std::string text = value.text();
  const auto* const octal = std::get_if<Octal>(&value.scalar);
  const std::optional<std::uint64_t> mode =
      octal != nullptr ? octal->number
                       : parse_number(text.substr(text.starts_with("0o") ? 2 : 0), 8);
  if (mode && *mode <= 0777 && (*mode & 0600) == 0600) return *mode;
  return fail(Errc::kInvalidArgument,
              "'{}' is not an octal mode that lets the owner read and write, such as 0660",
              printable(text));
}

Result<std::string> resolve_path(const Value& value, const std::string& path) {
  // A shell leaves the ~ in SOCKET=file:~/vm.img as it is.
  if (value.file.empty() && path.starts_with("~/") && !os::has_file_type(S_IFDIR, "~")) {
    return fail(Errc::kInvalidArgument, "the shell has not expanded the ~ in '{}'; write $HOME",
                printable(path));
  }
  if (value.file.empty() || path.empty()) return path;
  if (path.starts_with('$') || path.starts_with("~/")) return with_systemd_folder(path);
  return (std::filesystem::path(value.file).parent_path() / path).string();
}

Result<std::string> resolve_address(const Value& value, const std::string& address) {
  if (value.file.empty() || strncasecmp(address.c_str(), "shm:", 4) != 0) return address;
  const std::string socket = address.substr(address.compare(4, 2, "//") == 0 ? 6 : 4);
  if (socket.starts_with('@')) return address;
  const auto path = resolve_path(value, socket);
  FARBLOCK_TRY(path);
  return "shm:" + *path;
}

}  // namespace farblock::service
