// JSON values. Only json.cpp includes nlohmann-json, which is slow to compile.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace farblock::service {

/// An immutable value or a growing object or array. Copies share the same value.
///
///   Json::object({{"iops", 1.5e6}, {"cpus", Json::array().push(0).push(1)}}).print();
class Json {
 public:
  Json();  ///< null
  Json(bool value);
  Json(double value);
  Json(std::int64_t value);
  Json(std::uint64_t value);
  template <std::integral T>
  Json(T value)
      : Json(static_cast<std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>>(
            value)) {}
  /// Bytes that are not UTF-8 are replaced.
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}

  /// Members keep their order.
  static Json object(std::initializer_list<std::pair<std::string_view, Json>> members = {});
  static Json array(const std::vector<std::string>& texts = {});

  /// Both take a copy of `value` as it is now.
  Json& set(std::string_view name, const Json& value);
  Json& push(const Json& value);

  /// Prints the value on standard output, indented.
  void print() const;
  /// Returns the value in one line, unless `indent` is given.
  [[nodiscard]] std::string dump(int indent = -1) const;
  /// Returns nothing if `text` is not JSON, or is nested too deeply.
  static std::optional<Json> parse(std::string_view text);

  // Reading never fails: what is missing, or of another type, is null, empty or zero.
  Json operator[](std::string_view name) const;
  [[nodiscard]] std::vector<Json> items() const;
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] std::uint64_t count() const;
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] bool is_null() const;

 private:
  struct Value;
  std::shared_ptr<Value> value_;
};

}  // namespace farblock::service
