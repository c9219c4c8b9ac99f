// CLI11 splits the arguments and writes the help. This file stores the values and words the errors.
#include "cli/parser.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cctype>
#include <cstdio>

#include "os/text/lists.h"
#include "os/text/spelling.h"
#include "service/config/keys.h"
#include "service/log/log_text.h"

namespace farblock::cli {
namespace {

using service::Setting;

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

struct ParsedCommand {
  const Command& command;
  const CLI::App& app;
  std::string path;  // "farblock perf soak"
};

bool is_positional(const Setting& setting) { return std::isupper(setting.name.front()) != 0; }

/// Returns "--depth" or "ADDRESS".
std::string flag_of(const Setting& setting) {
  return is_positional(setting) ? setting.name : "--" + setting.name;
}

void add_option(CLI::App& app, const Setting& setting) {
  const std::string names =
      flag_of(setting) + (setting.aliases.empty() ? "" : ",") + setting.aliases;
  CLI::Option* const option = setting.form.empty() ? app.add_flag(names)->disable_flag_override()
                                                   : app.add_option(names)->take_all();
  option->description(setting.help + (setting.is_required ? " (required)" : ""));
  option->group(setting.group);
  if (!is_positional(setting)) {
    option->type_name(setting.form);
  } else if (setting.is_repeated) {
    option->expected(-1)->allow_extra_args();
  }
}

void add_command(CLI::App& app, const Command& command) {
  for (const Setting& setting : command.settings()) add_option(app, setting);
  for (const Command& sub : command.subcommands) {
    add_command(*app.add_subcommand(sub.name, sub.summary)->group("Commands"), sub);
  }
  app.footer(command.footer);  // Last, because a new subcommand would inherit it.
}

std::vector<ParsedCommand> parsed_commands(const Command& program, const CLI::App& app) {
  std::vector<ParsedCommand> chain{{program, app, program.name}};
  for (std::size_t level = 0; level < chain.size(); ++level) {
    const ParsedCommand outer = chain[level];
    for (const Command& sub : outer.command.subcommands) {
      const CLI::App& inner = *outer.app.get_subcommand(sub.name);
      if (inner.parsed()) chain.push_back({sub, inner, outer.path + " " + sub.name});
    }
  }
  return chain;
}

Failure wrong_usage(const ParsedCommand& parsed, const std::string& what) {
  std::string usage = parsed.path;
  if (!parsed.command.subcommands.empty())
    usage += " " + join(texts_of(parsed.command.subcommands, &Command::name), "|");
  for (const Setting& setting : parsed.command.settings()) {
    if (is_positional(setting)) {
      usage += setting.is_required ? " " + setting.name : " [" + setting.name + "]";
    } else if (setting.is_required) {
      usage += " " + flag_of(setting) + " " + setting.form;
    }
  }
  return fail(Errc::kInvalidArgument, "{}; usage: {} [OPTIONS] (see {} --help)", what, usage,
              parsed.path);
}

/// Returns the end of an error about `typed`, which is empty if none of `names` is near it.
std::string suggestion(std::string_view typed, const std::vector<std::string>& names,
                       std::string_view prefix) {
  const auto nearest = nearest_word(typed, names);
  return nearest ? fmt::format("; the nearest valid one is '{}{}'", prefix, *nearest) : "";
}

std::string flag_suggestion(const CLI::App& app, std::string_view typed) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    names.insert(names.end(), option->get_lnames().begin(), option->get_lnames().end());
  }
  typed.remove_prefix(std::min(typed.find_first_not_of('-'), typed.size()));
  return suggestion(typed.substr(0, typed.find('=')), names, "--");
}

Result<> refuse_leftovers(const ParsedCommand& parsed) {
  const Command& command = parsed.command;
  for (const std::string& word : parsed.app.remaining()) {
    if (word == "--") continue;
    const bool is_flag = word.size() > 1 && word.front() == '-';
    const char* kind = command.subcommands.empty() ? "unexpected argument" : "unknown command";
    return wrong_usage(
        parsed,
        fmt::format("{} '{}'{}", is_flag ? "unknown flag" : kind, printable(word),
                    is_flag ? flag_suggestion(parsed.app, word)
                            : suggestion(word, texts_of(command.subcommands, &Command::name), "")));
  }
  return {};
}

Result<> store_flag(const ParsedCommand& parsed, const Setting& setting) {
  const std::string flag = flag_of(setting);
  const std::vector<std::string>& texts = parsed.app.get_option(flag)->results();
  if (texts.empty())
    return setting.is_required ? wrong_usage(parsed, flag + " is missing") : Result<>();
  if (setting.form.empty()) return setting.store({true, flag});
  if (texts.size() > 1 && !setting.is_repeated) {
    return fail(Errc::kInvalidArgument, "{} is given {} times; give it once", flag, texts.size());
  }
  for (const std::string& text : texts) {
    if (text.empty()) return wrong_usage(parsed, flag + " is empty");
    if (auto stored = setting.store({text, flag}); !stored) return fail(stored.error(), "{}", flag);
  }
  return {};
}

/// Rewords CLI11's error for `--switch=VALUE`.
std::string in_plain_words(const std::string& error) {
  const std::size_t name_ends = error.find(" was given a disallowed flag override");
  if (name_ends == std::string::npos) return error;
  return fmt::format("--{} takes no value; give it alone, or leave it out",
                     error.substr(0, name_ends));
}

Result<> parse_and_run(const Command& program, CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::fputs(app.help().c_str(), stdout);
    return {};
  } catch (const CLI::CallForVersion& request) {
    std::puts(request.what());
    return {};
  } catch (const CLI::ParseError& error) {
    return wrong_usage(parsed_commands(program, app).back(),
                       in_plain_words(printable(error.what())));
  }
  const auto chain = parsed_commands(program, app);
  for (const ParsedCommand& parsed : chain) {
    FARBLOCK_TRY(refuse_leftovers(parsed));
    for (const Setting& setting : parsed.command.settings())
      FARBLOCK_TRY(store_flag(parsed, setting));
  }
  if (!chain.back().command.action) return wrong_usage(chain.back(), "a command is missing");
  return chain.back().command.action();
}

}  // namespace

int run_program(const Command& program, int argc, char** argv) {
  CLI::App app(program.summary, program.name);
  app.allow_extras()->require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("{} {}", program.name, version()));
  app.get_formatter()->column_width(34);
  add_command(app, program);

  Result<> outcome = parse_and_run(program, app, argc, argv);
  // Also after a failure, so that the command's output comes before its error.
  if ((std::fflush(stdout) != 0 || std::ferror(stdout) != 0) && outcome) {
    outcome = fail(Errc::kIo, "cannot write to standard output: {}", errno_error(errno).message);
  }
  if (outcome) return 0;
  std::fprintf(stderr, "%s: %s\n", parsed_commands(program, app).back().path.c_str(),
               service::one_line(service::without_keys(outcome.error().message)).c_str());
  return outcome.error().code == Errc::kInvalidArgument ? kWrongUsage : kFailure;
}

}  // namespace farblock::cli
