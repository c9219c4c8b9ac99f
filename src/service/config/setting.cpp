// Matches what a user gave to the settings that there are.
#include "service/config/setting.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "os/text/lists.h"
#include "os/text/spelling.h"

namespace farblock::service {
namespace {

const Setting* find_setting(const Table& table, const std::string& key) {
  const auto found = std::ranges::find(table, key, &Setting::key);
  return found == table.end() ? nullptr : &*found;
}

// What other programs call a setting. The first that the table has is suggested.
constexpr std::array<std::pair<std::string_view, const char*>, 10> kOtherNames = {
    {{"path", "file"},
     {"device", "file"},
     {"dev", "file"},
     {"filename", "file"},
     {"path", "socket"},
     {"vhost", "socket"},
     {"storage-server", "address"},
     {"target", "address"},
     {"volume", "address"},
     {"ro", "read-only"}}};

Failure unknown_key(const Entry& entry, const Table& table, const Table& outer) {
  const auto unknown = [&](const std::string& remedy) {
    return fail(Errc::kInvalidArgument, "{}: unknown key '{}'; {}", entry.line,
                printable(entry.key), remedy);
  };
  const auto suggest = [&](const std::string& key) {
    return unknown(fmt::format("the nearest valid one is '{}'", key));
  };
  for (const auto& [other, key] : kOtherNames) {
    if (entry.key == other && find_setting(table, key) != nullptr) return suggest(key);
  }
  if (find_setting(outer, entry.key) != nullptr) {
    return fail(Errc::kInvalidArgument,
                "{}: '{}' is a key of the whole daemon; move it above the first [[table]]",
                entry.line, entry.key);
  }
  std::vector<std::string> keys(table.size());
  std::ranges::transform(table, keys.begin(), &Setting::key);
  if (const auto nearest = nearest_word(entry.key, keys)) return suggest(*nearest);
  return unknown(outer.empty()
                     ? "above the first [[table]], the keys are the flags that --help lists"
                     : "this table's keys are " + join(keys, ", "));
}

Result<> take_plain(const Setting& setting, const Value& value) {
  if (setting.form.empty() && value.type != Value::Type::kBoolean) {
    return fail(Errc::kInvalidArgument, "write true or false, with no quotes");
  }
  if (!setting.form.empty() && (value.type != Value::Type::kText || value.text.empty())) {
    return fail(Errc::kInvalidArgument, "{}write {} = \"{}\"",
                value.type == Value::Type::kText ? "it is empty; " : "", setting.key, setting.form);
  }
  if (value.text.find('\0') != std::string::npos) {
    return fail(Errc::kInvalidArgument, "'{}' holds a NUL character", printable(value.text));
  }
  return setting.take(value);
}

// `[volume.vm]` is a common guess.
Result<> take_fields(const Setting& setting, const Value& value, const Table& table) {
  for (const Entry& field : value.fields) {
    if (field.values.empty() || field.values.front().type != Value::Type::kTable) continue;
    return fail(Errc::kInvalidArgument, "{}: start each {} with a line [[{}]], and nest no table",
                field.line, setting.key, setting.key);
  }
  return setting.take_table(value, table);
}

Result<std::string> with_systemd_folder(const std::string& path) {
  const std::string first = path.substr(0, path.find('/'));
  for (const std::string name : {"CREDENTIALS_DIRECTORY", "RUNTIME_DIRECTORY", "STATE_DIRECTORY"}) {
    if (first != "$" + name && first != "${" + name + "}") continue;
    const char* const value = secure_getenv(name.c_str());
    if (value == nullptr || *value == '\0') {
      return fail(Errc::kInvalidArgument, "${} is not set; set it, as systemd does for a service",
                  name);
    }
    const std::string folders = value;  // systemd separates several by colons.
    return folders.substr(0, folders.find(':')) + path.substr(first.size());
  }
  return fail(Errc::kInvalidArgument,
              "'{}' is not expanded; write the path in full, or start it with "
              "$CREDENTIALS_DIRECTORY, $RUNTIME_DIRECTORY or $STATE_DIRECTORY",
              printable(first));
}

}  // namespace

Result<> take_all(const Table& table, const std::vector<Entry>& entries, const Table& outer) {
  for (const Entry& entry : entries) {
    const Setting* const setting = find_setting(table, entry.key);
    if (setting == nullptr) return unknown_key(entry, table, outer);
    if (!setting->repeated && entry.values.size() != 1) {
      return fail(Errc::kInvalidArgument, "{}: {} takes one value, not a list", entry.line,
                  entry.key);
    }
    for (const Value& value : entry.values) {
      if (value.type == Value::Type::kTable && setting->take_table) {
        FARBLOCK_TRY(take_fields(*setting, value, table));
      } else if (const Result<> taken = take_plain(*setting, value); !taken) {
        return fail(taken.error(), "{}", value.place);
      }
    }
  }
  return {};
}

Result<std::string> path_in(const Value& value, const std::string& path) {
  if (value.file.empty() || path.empty()) return path;
  if (path.starts_with('$') || path.starts_with("~/")) return with_systemd_folder(path);
  return (std::filesystem::path(value.file).parent_path() / path).string();
}

Result<std::string> address_in(const Value& value, const std::string& address) {
  if (value.file.empty() || strncasecmp(address.c_str(), "shm:", 4) != 0) return address;
  const std::string socket = address.substr(address.compare(4, 2, "//") == 0 ? 6 : 4);
  if (socket.starts_with('@')) return address;
  const auto path = path_in(value, socket);
  FARBLOCK_TRY(path);
  return "shm:" + *path;
}

Setting::Take store_text(std::string& into) {
  return store(into, [](const std::string& text) { return Result<std::string>(text); });
}

Setting::Take store_path(std::string& into) {
  return [&into](const Value& value) {
    return store(into, [&](const std::string& text) { return path_in(value, text); })(value);
  };
}

}  // namespace farblock::service
