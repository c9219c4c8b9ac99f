// Flags and logging that several commands have in common.
#include "cli/shared_flags.h"

#include <cstdio>

#include "service/config/flags.h"
#include "service/config/keys.h"
#include "service/log/log_text.h"

namespace farblock::cli {
namespace {

void add_setting(Command command, const service::Setting& setting, const OnValue& on_value) {
  const std::string flag = "--" + setting.key;
  const std::string names =
      setting.letter == '\0' ? flag : fmt::format("-{},{}", setting.letter, flag);
  const auto reader = [=](const std::string& text) {
    using Type = service::Value::Type;
    const Type type = setting.form.empty() ? Type::kBoolean : Type::kText;
    return on_value(setting, {.text = text, .type = type, .place = flag});
  };
  command.group(setting.group);
  if (setting.form.empty()) {
    command.flag(names, setting.help, reader);
  } else if (const Option option = command.custom(names, setting.form, setting.help, reader);
             setting.repeated) {
    option.repeated();
  }
}

Result<> take_at_once(const service::Setting& setting, const service::Value& value) {
  return setting.take(value);
}

}  // namespace

void add_flags(Command command, const service::Table& table, const OnValue& on_value) {
  for (const service::Setting& setting : table) add_setting(command, setting, on_value);
  command.group("Options");
}

void add_rdma_flags(Command command, fabric::DomainOptions& into) {
  add_flags(command, service::rdma_settings(into), take_at_once);
}

void add_key_flag(Command command, std::optional<Key>& into) {
  const char* const help = "The key that both sides hold, made by `farblock keygen`";
  add_flags(command, {{"key-file", "PATH", help, service::store_key(into)}}, take_at_once);
}

LogCallback log_to_standard_error(bool verbose) {
  return [verbose](LogLevel level, std::string_view line) {
    if (level < LogLevel::kWarning && !verbose) return;
    std::fprintf(stderr, "farblock: %s%s\n", level >= LogLevel::kWarning ? "warning: " : "",
                 service::one_line(line).c_str());
  };
}

}  // namespace farblock::cli
