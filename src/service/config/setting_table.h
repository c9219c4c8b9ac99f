// Declares settings. One declaration gives the flag, its help, and its name in a TOML file.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "os/error.h"
#include "os/text/lists.h"
#include "service/config/value.h"

namespace farblock::service {

class SettingTable;

struct Setting {
  /// Checks and stores one value. The caller puts the value's location before an error.
  using Store = std::function<Result<>(const Value&)>;
  /// Stores a [[NAME]] table that stands in `outer`. Its errors already start with their location.
  using StoreTable = std::function<Result<>(const Value&, const SettingTable& outer)>;

  std::string name;  ///< "depth" for the flag --depth, or in capitals for a positional argument.
  std::string form;  ///< Stands for the value in the help, such as "PATH". Empty for a switch.
  std::string help;
  std::string group;  ///< Its heading in the help.
  Store store;
  StoreTable store_table;  ///< Empty if the setting takes no table.
  std::string aliases;     ///< Other flags for it, such as "-d", separated by commas.
  bool is_repeated = false;
  bool is_required = false;
  bool is_reloadable = false;  ///< A running daemon can change it.

  Setting& repeated() { return set(is_repeated); }
  Setting& required() { return set(is_required); }
  Setting& reloadable() { return set(is_reloadable); }

 private:
  Setting& set(bool& property) {
    property = true;
    return *this;
  }
};

template <typename T>
struct ElementOf : std::type_identity<T> {};
template <typename T>
struct ElementOf<std::optional<T>> : std::type_identity<T> {};
template <typename T>
struct ElementOf<std::vector<T>> : std::type_identity<T> {};

enum class Zero : std::uint8_t { kRefused, kAllowed };

/// The settings of a command or of a TOML table, in the order of the help.
///
///   table.count("depth", options.depth, "Requests in flight (32)", 1, 1024);
///
/// `into` is a T, a std::optional<T>, or a std::vector<T> for a setting that may be repeated. The
/// table borrows it, and leaves it unchanged unless the user gives the setting. A returned Setting
/// is valid until the next declaration.
class SettingTable {
  template <typename T>
  using Element = typename ElementOf<T>::type;
  template <typename T>
  static constexpr std::uint64_t kMax = std::numeric_limits<Element<T>>::max();
  using Text = const std::string&;

 public:
  static constexpr const char* kDefaultGroup = "Options";

  /// Sets the heading, in the help, of the settings that are declared next.
  void group(Text heading) { group_ = heading; }

  Setting& custom(Text name, Text form, Text help, Setting::Store store) {
    return settings_.emplace_back(Setting{name, form, help, group_, std::move(store)});
  }

  /// `read` turns a Value into a Result of what is stored.
  template <typename T, typename Read>
  Setting& typed(Text name, T& into, Text form, Text help, Read read) {
    constexpr bool kIsList = std::is_same_v<T, std::vector<Element<T>>>;
    Setting& setting = custom(name, form, help, [&into, read](const Value& value) -> Result<> {
      const auto element = read(value);
      FARBLOCK_TRY(element);
      if constexpr (kIsList) {
        into.push_back(static_cast<Element<T>>(*element));
      } else {
        into = static_cast<Element<T>>(*element);
      }
      return {};
    });
    return kIsList ? setting.repeated() : setting;
  }

  /// A switch: a flag that takes no value, and true or false in a file.
  template <typename T>
  Setting& toggle(Text name, T& into, Text help = "") {
    return typed(name, into, "", help,
                 [](const Value& value) -> Result<bool> { return std::get<bool>(value.scalar); });
  }

  template <typename T>
  Setting& text(Text name, T& into, Text form, Text help = "") {
    return typed(name, into, form, help,
                 [](const Value& value) -> Result<std::string> { return value.text(); });
  }

  template <typename T>
  Setting& argument(Text name, T& into, Text help) {
    return text(name, into, name, help);
  }

  template <typename T>
  Setting& count(Text name, T& into, Text help, std::uint64_t min = 0,
                 std::uint64_t max = kMax<T>) {
    return typed(name, into, "N", help,
                 [=](const Value& value) { return read_count(value.scalar, min, max); });
  }

  template <typename T>
  Setting& size(Text name, T& into, Text help, std::uint64_t min = 0, std::uint64_t max = kMax<T>) {
    return typed(name, into, "SIZE", help,
                 [=](const Value& value) { return read_size(value.scalar, min, max); });
  }

  /// A time such as 5, 0.25 or 500ms. T is std::chrono::milliseconds or a finer duration.
  template <typename T>
  Setting& seconds(Text name, T& into, Text help, Zero zero = Zero::kRefused) {
    return typed(name, into, "SECONDS", help, [=](const Value& value) {
      return to_duration(value.scalar, zero == Zero::kAllowed);
    });
  }

  /// One of a few words, each with the value that it stands for.
  template <typename T>
  Setting& choice(Text name, T& into, Text help,
                  const std::vector<std::pair<std::string, Element<T>>>& choices) {
    const auto words = texts_of(choices, [](const auto& one) { return one.first; });
    return typed(name, into, "WORD", help + ": " + join(words, ", "), [=](const Value& value) {
      return read_choice(value.text(), words).map([&](std::size_t i) { return choices[i].second; });
    });
  }

  [[nodiscard]] const std::vector<Setting>& settings() const { return settings_; }
  /// Returns null if no setting has this name.
  [[nodiscard]] const Setting* find(Text name) const;

  /// Stores the values of `entries`. `outer` is the table that contains this one, if there is one.
  /// Errors: the first one, starting with its location. For an unknown name it suggests another.
  Result<> store(const std::vector<Entry>& entries, const SettingTable* outer = nullptr) const;

 private:
  std::vector<Setting> settings_;
  std::string group_ = kDefaultGroup;
};

}  // namespace farblock::service
