#include "service/config/setting_table.h"

#include <algorithm>
#include <array>

#include "os/text/spelling.h"

namespace farblock::service {
namespace {

// What other programs call a setting. The error suggests the first match that the table has, and
// that the user has not given.
constexpr std::array<std::pair<std::string_view, const char*>, 10> kOtherNames = {
    {{"path", "socket"},
     {"path", "file"},
     {"device", "file"},
     {"dev", "file"},
     {"filename", "file"},
     {"vhost", "socket"},
     {"storage-server", "address"},
     {"target", "address"},
     {"volume", "address"},
     {"ro", "read-only"}}};

Failure unknown_setting(const Entry& entry, const std::vector<Entry>& given,
                        const SettingTable& table, const SettingTable* outer) {
  const auto unknown = [&](const std::string& remedy) {
    return fail(Errc::kInvalidArgument, "{}: unknown key '{}'; {}", entry.line,
                printable(entry.name), remedy);
  };
  const auto suggest = [&](const std::string& name) {
    return unknown(fmt::format("the nearest valid one is '{}'", name));
  };
  for (const auto& [other, name] : kOtherNames) {
    if (entry.name != other || table.find(name) == nullptr) continue;
    if (std::ranges::count(given, name, &Entry::name) == 0) return suggest(name);
  }
  if (outer != nullptr && outer->find(entry.name) != nullptr) {
    return fail(Errc::kInvalidArgument,
                "{}: '{}' is a key of the whole daemon; move it above the first [[table]]",
                entry.line, entry.name);
  }
  const auto names = texts_of(table.settings(), &Setting::name);
  if (const auto nearest = nearest_word(entry.name, names)) return suggest(*nearest);
  return unknown(outer == nullptr
                     ? "above the first [[table]], the keys are the flags that --help lists"
                     : "this table's keys are " + join(names, ", "));
}

Result<> store_scalar(const Setting& setting, const Value& value) {
  const bool is_boolean = std::holds_alternative<bool>(value.scalar);
  const bool has_wrong_type = value.is_table || is_boolean;
  if (setting.form.empty() && !is_boolean) {
    return fail(Errc::kInvalidArgument, "write true or false, with no quotes");
  }
  if (!setting.form.empty() && (has_wrong_type || value.text().empty())) {
    return fail(Errc::kInvalidArgument, "{}write {} = \"{}\"",
                has_wrong_type ? "" : "it is empty; ", setting.name, setting.form);
  }
  if (value.text().find('\0') != std::string::npos) {
    return fail(Errc::kInvalidArgument, "'{}' holds a NUL character", printable(value.text()));
  }
  return setting.store(value);
}

// Users often guess `[volume.vm]`.
Result<> refuse_nested_tables(const Setting& setting, const Value& table) {
  for (const Entry& field : table.fields) {
    if (field.values.empty() || !field.values.front().is_table) continue;
    return fail(Errc::kInvalidArgument, "{}: start each {} with a line [[{}]], and nest no table",
                field.line, setting.name, setting.name);
  }
  return {};
}

}  // namespace

const Setting* SettingTable::find(const std::string& name) const {
  const auto found = std::ranges::find(settings_, name, &Setting::name);
  return found == settings_.end() ? nullptr : &*found;
}

Result<> SettingTable::store(const std::vector<Entry>& entries, const SettingTable* outer) const {
  for (const Entry& entry : entries) {
    const Setting* const setting = find(entry.name);
    if (setting == nullptr) return unknown_setting(entry, entries, *this, outer);
    if (!setting->is_repeated && entry.values.size() != 1) {
      return fail(Errc::kInvalidArgument, "{}: {} takes one value, not a list", entry.line,
                  entry.name);
    }
    for (const Value& value : entry.values) {
      if (value.is_table && setting->store_table) {
        FARBLOCK_TRY(refuse_nested_tables(*setting, value));
        FARBLOCK_TRY(setting->store_table(value, *this));
      } else if (const Result<> stored = store_scalar(*setting, value); !stored) {
        return fail(stored.error(), "{}", value.location);
      }
    }
  }
  return {};
}

}  // namespace farblock::service
