#include "volume/pool/settings_text.h"

#include <toml++/toml.h>

#include <algorithm>
#include <charconv>

#include "block/limit_text.h"
#include "os/error.h"
#include "os/text/lists.h"
#include "os/text/spelling.h"

namespace farblock::volume {
namespace {

// toml++ recurses for each part of a dotted name.
constexpr std::size_t kMaxDotsInSettingsLine = 1000;
constexpr std::size_t kRoomForFileKeyBytes = 256;

std::string toml_string(std::string_view text) {
  std::string out = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') out += '\\';
    out += letter;
  }
  return out + '"';
}

Result<> read_switch(const toml::node& node, bool& into) {
  if (!node.is_boolean())
    return fail(Errc::kInvalidArgument, "write true or false, with no quotes");
  into = node.as_boolean()->get();
  return {};
}

Result<std::string> read_string(const toml::node& node) {
  const auto* const text = node.as_string();
  if (text == nullptr || text->get().empty()) {
    return fail(Errc::kInvalidArgument, "write a text in quotes that is not empty");
  }
  return text->get();
}

Result<> read_names(const toml::node& node, std::vector<std::string>& into) {
  if (!node.is_array()) return assign(into.emplace_back(), read_string(node));
  for (const toml::node& item : *node.as_array()) {
    FARBLOCK_TRY(assign(into.emplace_back(), read_string(item)));
  }
  return {};
}

template <typename Number>
Result<> read_number(const toml::node& node, Number& into, Result<Number> (*parse)(const Scalar&)) {
  if (const auto* whole = node.as_integer()) return assign(into, parse(whole->get()));
  if (const auto* text = node.as_string()) return assign(into, parse(text->get()));
  return fail(Errc::kInvalidArgument, "write a whole number");
}

Result<> read_id(const toml::node& node, std::uint64_t& into) {
  const std::string text = read_string(node).value_or("");
  const char* const end = text.data() + text.size();
  if (text.size() == 16 && std::from_chars(text.data(), end, into, 16).ptr == end && into != 0) {
    return {};
  }
  return fail(Errc::kInvalidArgument,
              "write 16 hexadecimal digits in quotes, or remove the line for a new id");
}

Result<> read_setting(std::string_view key, const toml::node& node, PoolSettings& into,
                      std::string* file) {
  if (key == "id") return read_id(node, into.id);
  if (key == "block-size") return read_number(node, into.block_size_bytes, parse_block_size);
  if (key == "read-only") return read_switch(node, into.read_only);
  if (key == "shared") return read_switch(node, into.shared);
  if (key == "direct") return read_switch(node, into.direct);
  if (key == "snapshot") return read_switch(node, into.is_snapshot);
  if (key == "iops") return read_number(node, into.limits.iops, block::parse_iops);
  if (key == "bandwidth") {
    return read_number(node, into.limits.bytes_per_second, block::parse_bandwidth);
  }
  if (key == "readers") return read_names(node, into.readers);
  if (key == "writers") return read_names(node, into.writers);
  if (key == "hosts") return read_names(node, into.hosts);
  if (key == "origin") return assign(into.origin, read_string(node));
  if (key == "origin-id") return read_id(node, into.origin_id);
  if (key == "file" && file != nullptr) return assign(*file, read_string(node));
  const std::vector<std::string> keys = {"readers", "writers",    "hosts",     "iops",  "bandwidth",
                                         "shared",  "block-size", "read-only", "direct"};
  const auto nearest = nearest_word(key, keys);
  return fail(Errc::kInvalidArgument, "there is no such key; {}",
              nearest ? "the nearest valid one is " + *nearest : "they are " + join(keys, ", "));
}

Result<toml::table> parse_toml(std::string_view text) {
  if (text.size() > kMaxSettingsBytes) {
    return fail(Errc::kInvalidArgument, "it is over {} bytes long", kMaxSettingsBytes);
  }
  if (text.find('\0') != std::string_view::npos) {
    return fail(Errc::kInvalidArgument, "it is UTF-16, or no text; save it as UTF-8");
  }
  std::size_t dots = 0;
  for (const char letter : text) {
    dots = letter == '\n' ? 0 : dots + (letter == '.' ? 1 : 0);
    if (dots > kMaxDotsInSettingsLine) {
      return fail(Errc::kInvalidArgument, "a line has too many dots; break it up");
    }
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    return fail(Errc::kInvalidArgument,
                "line {}: {}; write UTF-8, with lines such as writers = [\"alice\"]",
                error.source().begin.line, printable(error.description()));
  }
}

}  // namespace

// What restricts a volume comes first, so that a text that is cut short gives fewer rights.
std::string to_text(const PoolSettings& settings) {
  std::string text;
  const auto add = [&](const char* key, const auto& value, bool is_set) {
    if (is_set) text += fmt::format("{} = {}\n", key, value);
  };
  const auto add_list = [&](const char* key, const auto& names, const char* separator) {
    add(key, "[" + join(texts_of(names, toml_string), separator) + "]", !names.empty());
  };
  add("read-only", true, settings.read_only);
  add("id", fmt::format("\"{:016x}\"", settings.id), settings.id != 0);
  add("snapshot", true, settings.is_snapshot);
  add("origin", toml_string(settings.origin), !settings.origin.empty());
  add("origin-id", fmt::format("\"{:016x}\"", settings.origin_id), settings.origin_id != 0);
  add("block-size", settings.block_size_bytes, true);
  add("direct", true, settings.direct);
  add("iops", settings.limits.iops, settings.limits.iops != 0);
  add("bandwidth", settings.limits.bytes_per_second, settings.limits.bytes_per_second != 0);
  add("shared", true, settings.shared);
  add_list("readers", settings.readers, ", ");
  add_list("writers", settings.writers, ", ");
  add_list("hosts", settings.hosts, ",\n         ");
  return text;
}

Result<PoolSettings> parse_settings(std::string_view text, std::string* file) {
  const auto table = parse_toml(text);
  FARBLOCK_TRY(table);
  // A failed save leaves an empty file.
  if (table->empty()) return fail(Errc::kInvalidArgument, "it holds no setting");
  PoolSettings settings;
  for (const auto& [key, node] : *table) {
    const Result<> read = read_setting(key.str(), node, settings, file);
    if (!read) {
      return fail(read.error(), "line {}: {}", node.source().begin.line, printable(key.str(), 64));
    }
  }
  if (settings.is_snapshot && !settings.read_only) {
    return fail(Errc::kInvalidArgument,
                "a snapshot needs read-only = true; to write to it, remove snapshot = true too, "
                "and in a folder run `chmod u+w` on its file");
  }
  return settings;
}

Result<> check_storable(const PoolSettings& settings) {
  const std::string text = to_text(settings);
  if (text.size() + kRoomForFileKeyBytes > kMaxSettingsBytes) {
    return fail(Errc::kInvalidArgument, "its lists are too long to be stored; name fewer");
  }
  const auto read = parse_settings(text);
  if (!read) return fail(read.error(), "its settings cannot be stored");
  if (*read == settings) return {};
  return fail(Errc::kInvalidArgument, "its settings cannot be stored");
}

}  // namespace farblock::volume
