// Declaring commands and their flags. The only way to CLI11, which is slow to compile.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "os/error.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "service/config/values.h"

namespace farblock::cli {

namespace detail {

struct OptionState;
struct CommandState;

/// What a flag stores in a variable of type T.
template <typename T>
struct Stored {
  using Value = T;
  static constexpr bool kMany = false;
};
template <typename T>
struct Stored<std::optional<T>> : Stored<T> {};
template <typename T>
struct Stored<std::vector<T>> : Stored<T> {
  static constexpr bool kMany = true;
};

/// The most that a variable of type T can count.
template <typename T>
inline constexpr std::uint64_t kMax = std::numeric_limits<typename Stored<T>::Value>::max();

using service::read_choice;
using service::read_count;
using service::read_size;

}  // namespace detail

/// A declared flag or positional argument. Copies name the same one.
class Option {
 public:
  Option() = default;
  Option required() const;
  Option repeated() const;
  /// Whether the user gave it. Ask from the command's action.
  [[nodiscard]] bool given() const;

 private:
  friend class Command;
  explicit Option(detail::OptionState* state) : state_(state) {}
  detail::OptionState* state_ = nullptr;
};

enum class Zero : std::uint8_t { kRefused, kAllowed };

/// A command being declared. Copies name the same one.
///
///   auto& flags = command.keep<Flags>();
///   command.count("--depth,--task-count", flags.depth, "Requests in flight (32)", 1, 1024);
///   command.run([&flags] { return bench(flags); });
///
/// `names` is "-d,--device", with any aliases; a name with no dash, such as "ADDRESS", declares a
/// positional argument. `into` is a T, a std::optional<T>, or a std::vector<T> for a flag that may
/// be repeated; it stays as it is when the flag is not given. Say a default in `help`.
class Command {
 public:
  /// Takes one value. Its error's message is shown after the flag's name.
  using Reader = std::function<Result<>(const std::string&)>;

  Command subcommand(const std::string& name, const std::string& summary);
  /// The heading, in the help, of the flags declared after it.
  void group(const std::string& heading);
  /// Shown at the end of the help.
  void footer(const std::string& text);
  /// What the command does. An error is printed in one line; kInvalidArgument, which stands for
  /// wrong usage, gives exit status 2, and any other code 1.
  void run(std::function<Result<>()> action);

  /// A T that lives until the action has returned, for the flags' variables.
  template <typename T>
  T& keep() {
    auto kept = std::make_shared<T>();
    hold(kept);
    return *kept;
  }

  Option flag(const std::string& names, bool& into, const std::string& help);
  /// A flag with no value. `reader` gets "true".
  Option flag(const std::string& names, const std::string& help, Reader reader);
  Option custom(const std::string& names, const std::string& form, const std::string& help,
                Reader reader);

  /// `form` stands for the value in the help: "PATH". An empty value is refused.
  template <typename T>
  Option text(const std::string& names, T& into, const std::string& form, const std::string& help) {
    return typed(names, into, form, help,
                 [](const std::string& value) { return Result<std::string>(value); });
  }

  template <typename T>
  Option count(const std::string& names, T& into, const std::string& help, std::uint64_t least = 0,
               std::uint64_t most = detail::kMax<T>) {
    return typed(names, into, "N", help,
                 [=](const std::string& value) { return detail::read_count(value, least, most); });
  }

  template <typename T>
  Option size(const std::string& names, T& into, const std::string& help, std::uint64_t least = 0,
              std::uint64_t most = detail::kMax<T>) {
    return typed(names, into, "SIZE", help,
                 [=](const std::string& value) { return detail::read_size(value, least, most); });
  }

  /// Such as 5, 0.25 or 500ms, into std::chrono::milliseconds or anything finer.
  template <typename T>
  Option seconds(const std::string& names, T& into, const std::string& help,
                 Zero zero = Zero::kRefused) {
    return typed(names, into, "SECONDS", help, [=](const std::string& value) {
      return parse_duration(value, zero == Zero::kAllowed);
    });
  }

  /// One of a few words, each with the value that it stands for.
  template <typename T>
  Option choice(const std::string& names, T& into, const std::string& help,
                std::vector<std::pair<std::string, typename detail::Stored<T>::Value>> choices) {
    std::vector<std::string> words;
    words.reserve(choices.size());
    for (const auto& one : choices) words.push_back(one.first);
    return typed(names, into, "WORD", help + ": " + join(words, ", "),
                 [=](const std::string& value) {
                   return detail::read_choice(value, words).map([&](std::size_t index) {
                     return choices[index].second;
                   });
                 });
  }

  /// `read` turns the text into a Result of the value.
  template <typename T, typename Read>
  Option typed(const std::string& names, T& into, const std::string& form, const std::string& help,
               Read read) {
    using Stored = detail::Stored<T>;
    const Option option =
        custom(names, form, help, [&into, read](const std::string& text) -> Result<> {
          auto value = read(text);
          FARBLOCK_TRY(value);
          if constexpr (Stored::kMany) {
            into.push_back(static_cast<typename Stored::Value>(*value));
          } else {
            into = static_cast<typename Stored::Value>(*value);
          }
          return {};
        });
    return Stored::kMany ? option.repeated() : option;
  }

 private:
  friend int run_program(int argc, char** argv, void (*declare)(Command));
  explicit Command(detail::CommandState* state) : state_(state) {}
  void hold(std::shared_ptr<void> kept);
  detail::CommandState* state_;
};

/// Has `declare` add the commands, parses the arguments and runs one; gives the exit status.
int run_program(int argc, char** argv, void (*declare)(Command));

}  // namespace farblock::cli
