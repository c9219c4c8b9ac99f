#include "service/config/config_file.h"

#include <fcntl.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <algorithm>

#include "os/error.h"
#include "os/fd.h"
#include "os/file.h"
#include "os/text/units.h"

namespace farblock::service {
namespace {

constexpr std::size_t kMaxConfigBytes = 4 * kMiB;
constexpr std::size_t kMaxDotsInLine = 1000;
constexpr int kMaxTableDepth = 3;

Result<std::string> read_config_text(const std::string& path) {
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  if (!file) return fail_errno("cannot open {}", path);
  std::string text(kMaxConfigBytes + 1, '\0');
  const ssize_t got = os::read_up_to(file.get(), text.data(), text.size());
  if (got < 0) return fail_errno("cannot read {}", path);
  if (static_cast<std::size_t>(got) <= kMaxConfigBytes) return text.substr(0, got);
  return fail(Errc::kInvalidArgument, "{} is over {}, so it is no configuration file", path,
              format_size(kMaxConfigBytes));
}

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  for (std::size_t start = 0; start <= text.size(); start += lines.back().size() + 1) {
    lines.push_back(text.substr(start, text.find('\n', start) - start));
  }
  return lines;
}

// Finds what toml++ would report badly or crash on: it recurses for each part of a dotted name.
Result<> check_text(const std::string& path, std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.substr(0, 2).find('\0') != std::string_view::npos) {
    return fail(Errc::kInvalidArgument, "{}:1: this is UTF-16, or no text; save it as UTF-8", path);
  }
  // A failed save leaves an empty file, and reloading that would remove every volume or disk.
  if (text.find_first_not_of(" \t\r\n\xef\xbb\xbf") == std::string_view::npos) {
    return fail(Errc::kInvalidArgument, "{}:1: the file is empty; write a setting or a # comment",
                path);
  }
  std::size_t number = 0;
  for (const std::string_view line : lines_of(text)) {
    ++number;
    if (static_cast<std::size_t>(std::ranges::count(line, '.')) > kMaxDotsInLine) {
      return fail(Errc::kInvalidArgument, "{}:{}: the line has over {} dots; break it up", path,
                  number, kMaxDotsInLine);
    }
  }
  return {};
}

// The line itself is never shown: it may hold a key.
const char* advice_for(std::string_view problem, std::string_view line) {
  const auto has = [](std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
  };
  if (has(problem, "utf-8")) return "; save the file as UTF-8";
  if (has(line, "\u201c") || has(line, "\u201d") || has(line, "\u2018")) {
    return "; use plain quotes, not curly ones";
  }
  if (has(problem, "after '\\r'")) return "; save the file with LF or CRLF line ends";
  if (has(line, "\u00a0")) return "; replace the no-break space by a plain one";
  if (has(problem, "escape")) return "; write a backslash as \\\\, or use single quotes";
  if (has(problem, "redefine") && has(problem, "table")) {
    return "; start each volume with [[volume]] and each disk with [[disk]], in double brackets";
  }
  if (has(problem, "redefine")) return "; give a key once, with a list if it has several values";
  const std::size_t equals = line.find('=');
  if (equals == std::string_view::npos) return "; a line is KEY = VALUE, [[TABLE]] or a # comment";
  return line.find_first_of("\"'", equals) == std::string_view::npos
             ? "; put text, sizes and modes in quotes"
             : "";
}

Failure not_toml(const std::string& path, std::string_view text, const toml::parse_error& error) {
  const std::vector<std::string_view> lines = lines_of(text);
  const std::size_t number = std::clamp<std::size_t>(error.source().begin.line, 1, lines.size());
  std::string_view problem = error.description();
  if (problem.starts_with("Error while parsing")) problem.remove_prefix(problem.find(": ") + 2);
  return fail(Errc::kInvalidArgument, "{}:{}: {}{}", path, number, printable(problem),
              advice_for(problem, lines[number - 1]));
}

Result<std::vector<Entry>> entries_of(const toml::table& table, const std::string& path, int depth);

// NOLINTNEXTLINE(misc-no-recursion): kMaxTableDepth bounds it.
Result<Value> value_of(const toml::node& node, const std::string& name, const std::string& path,
                       int depth) {
  Value value{.location = fmt::format("{}:{}: {}", path, node.source().begin.line, printable(name)),
              .file = path};
  if (const auto* text = node.as_string()) {
    value.scalar = text->get();
  } else if (const auto* whole = node.as_integer()) {
    const bool octal = whole->flags() == toml::value_flags::format_as_octal;
    value.scalar = octal ? Scalar(Octal{whole->get()}) : Scalar(whole->get());
  } else if (const auto* number = node.as_floating_point()) {
    value.scalar = number->get();
  } else if (const auto* boolean = node.as_boolean()) {
    value.scalar = boolean->get();
  } else if (node.is_table() && depth < kMaxTableDepth) {
    FARBLOCK_TRY(assign(value.fields, entries_of(*node.as_table(), path, depth + 1)));
    value.is_table = true;
  } else {
    return fail(Errc::kInvalidArgument,
                "{}: write text in quotes, a number, true, false or a list of those",
                value.location);
  }
  return value;
}

// NOLINTNEXTLINE(misc-no-recursion): kMaxTableDepth bounds it.
Result<std::vector<Entry>> entries_of(const toml::table& table, const std::string& path,
                                      int depth) {
  std::vector<std::pair<std::string, const toml::node*>> in_order;
  for (const auto& [name, node] : table) in_order.emplace_back(name.str(), &node);
  std::ranges::stable_sort(in_order, {},
                           [](const auto& pair) { return pair.second->source().begin.line; });
  std::vector<Entry> entries;
  for (const auto& [name, node] : in_order) {
    std::vector<const toml::node*> items{node};
    if (const toml::array* list = node->as_array()) {
      items.clear();
      for (const toml::node& item : *list) items.push_back(&item);
    }
    entries.push_back({name, {}, fmt::format("{}:{}", path, node->source().begin.line)});
    for (const toml::node* item : items) {
      FARBLOCK_TRY(
          assign(entries.back().values.emplace_back(), value_of(*item, name, path, depth)));
    }
  }
  return entries;
}

}  // namespace

Result<std::vector<Entry>> read_config_file(const std::string& path) {
  const auto text = read_config_text(path);
  FARBLOCK_TRY(text);
  FARBLOCK_TRY(check_text(path, *text));
  try {
    return entries_of(toml::parse(*text), path, 0);
  } catch (const toml::parse_error& error) {
    return not_toml(path, *text, error);
  }
}

}  // namespace farblock::service
