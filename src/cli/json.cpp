// JSON output, through nlohmann-json.
#include "cli/json.h"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace farblock::cli {

struct Json::Value {
  nlohmann::ordered_json json;
};

Json::Json() : value_(std::make_shared<Value>()) {}
Json::Json(bool value) : Json() { value_->json = value; }
Json::Json(double value) : Json() { value_->json = value; }
Json::Json(std::int64_t value) : Json() { value_->json = value; }
Json::Json(std::uint64_t value) : Json() { value_->json = value; }
Json::Json(std::string_view text) : Json() { value_->json = std::string(text); }

Json Json::object(std::initializer_list<std::pair<std::string_view, Json>> members) {
  Json made;
  made.value_->json = nlohmann::ordered_json::object();
  for (const auto& [key, value] : members) made.set(key, value);
  return made;
}

Json Json::array() {
  Json made;
  made.value_->json = nlohmann::ordered_json::array();
  return made;
}

Json& Json::set(std::string_view key, const Json& value) {
  value_->json[std::string(key)] = value.value_->json;
  return *this;
}

Json& Json::push(const Json& value) {
  value_->json.push_back(value.value_->json);
  return *this;
}

void Json::print() const {
  std::puts(value_->json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace).c_str());
}

}  // namespace farblock::cli
