// Settings, each declared once for both its flag and its key in a configuration file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "os/error.h"

namespace farblock::service {

struct Entry;

/// One value as a user gave it.
struct Value {
  enum class Type : std::uint8_t { kText, kBoolean, kTable };

  std::string text;  ///< A number's too. "true" or "false" for a boolean.
  Type type = Type::kText;
  std::vector<Entry> fields;  ///< Of a table.
  std::string place;          ///< For errors: "--cpu" or "target.toml:3: cpu".
  std::string file;           ///< The configuration file. Empty for a flag.
};

/// A flag with all that it was given, or a key of a file with its value or its list of them.
struct Entry {
  std::string key;
  std::vector<Value> values;
  std::string line;  ///< "target.toml:3". Empty for a flag.
};

struct Setting;
using Table = std::vector<Setting>;

struct Setting {
  /// Stores a value. Its error's message is shown after the value's place.
  using Take = std::function<Result<>(const Value&)>;

  std::string key;   ///< The flag is --KEY.
  std::string form;  ///< Stands for the value in the help. Empty for a switch.
  std::string help;
  Take take;
  bool repeated = false;
  bool reloaded = false;  ///< A running daemon can change it.
  /// If set, it takes a [[KEY]] table, and names the place of an error itself.
  std::function<Result<>(const Value&, const Table& outer)> take_table;
  std::string group = "Options";  ///< Its heading in the help.
  char letter = '\0';             ///< Of its short flag.
};

/// Hands each value to its setting. `outer` is the table around this one.
/// Errors: the first, which starts with its place; for an unknown key it gives the nearest.
Result<> take_all(const Table& table, const std::vector<Entry>& entries, const Table& outer = {});

/// `path`, which is part of `value`, as the process opens it. In a file it is relative to that
/// file, and may start with $CREDENTIALS_DIRECTORY, $RUNTIME_DIRECTORY or $STATE_DIRECTORY.
Result<std::string> path_in(const Value& value, const std::string& path);
/// The same for the socket of an `shm:` address. Any other address stays as it is.
Result<std::string> address_in(const Value& value, const std::string& address);

/// Stores what `read` makes of the text.
template <typename T, typename Read>
Setting::Take store(T& into, Read read) {
  return [&into, read](const Value& value) -> Result<> {
    auto taken = read(value.text);
    FARBLOCK_TRY(taken);
    into = std::move(*taken);
    return {};
  };
}

Setting::Take store_text(std::string& into);
Setting::Take store_path(std::string& into);

/// `T` is bool, or an optional one.
template <typename T>
Setting::Take store_switch(T& into) {
  return store(into, [](const std::string& text) { return Result<bool>(text == "true"); });
}

}  // namespace farblock::service
