#include "service/json.h"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace farblock::service {

namespace {

// NOLINTNEXTLINE(misc-no-recursion): `levels` bounds it.
bool is_deeper(const nlohmann::ordered_json& value, int levels) {
  if (!value.is_structured()) return false;
  for (const auto& member : value) {
    if (levels == 0 || is_deeper(member, levels - 1)) return true;
  }
  return false;
}

}  // namespace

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
  for (const auto& [name, value] : members) made.set(name, value);
  return made;
}

Json Json::array(const std::vector<std::string>& texts) {
  Json made;
  made.value_->json = texts;
  return made;
}

Json& Json::set(std::string_view name, const Json& value) {
  value_->json[std::string(name)] = value.value_->json;
  return *this;
}

Json& Json::push(const Json& value) {
  value_->json.push_back(value.value_->json);
  return *this;
}

void Json::print() const { std::puts(dump(2).c_str()); }

std::string Json::dump(int indent) const {
  return value_->json.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Json> Json::parse(std::string_view text) {
  constexpr int kMaxDepth = 16;  // Copying and printing recurse. Parsing does not.
  Json made;
  made.value_->json = nlohmann::ordered_json::parse(text, nullptr, false);
  if (made.value_->json.is_discarded() || is_deeper(made.value_->json, kMaxDepth))
    return std::nullopt;
  return made;
}

Json Json::operator[](std::string_view name) const {
  Json member;
  const auto found = value_->json.find(std::string(name));
  if (found != value_->json.end()) member.value_->json = *found;
  return member;
}

std::vector<Json> Json::items() const {
  std::vector<Json> all;
  if (!value_->json.is_array()) return all;
  for (const auto& item : value_->json) all.emplace_back().value_->json = item;
  return all;
}

std::vector<std::string> Json::names() const {
  std::vector<std::string> all;
  if (!value_->json.is_object()) return all;
  for (auto at = value_->json.begin(); at != value_->json.end(); ++at) all.push_back(at.key());
  return all;
}

std::string Json::text() const {
  return value_->json.is_string() ? value_->json.get<std::string>() : std::string();
}

double Json::number() const { return value_->json.is_number() ? value_->json.get<double>() : 0; }

std::uint64_t Json::count() const {
  return value_->json.is_number_unsigned() ? value_->json.get<std::uint64_t>() : 0;
}

bool Json::is_true() const { return value_->json.is_boolean() && value_->json.get<bool>(); }
bool Json::is_null() const { return value_->json.is_null(); }

}  // namespace farblock::service
