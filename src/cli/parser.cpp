// CLI11 splits the arguments and writes the help; values are read and errors worded here.
#include "cli/parser.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <list>

#include "os/text/spelling.h"
#include "service/config/keys.h"
#include "service/log/log_text.h"

namespace farblock::cli {

struct detail::OptionState {
  CLI::Option* option;
  std::string form;
  Command::Reader reader;
  bool required = false;
  bool repeated = false;
};

struct detail::CommandState {
  CLI::App* app = nullptr;
  std::string path;  // "farblock perf write"
  std::string group = "Options";
  std::function<Result<>()> action;
  std::vector<std::shared_ptr<void>> kept;
  std::list<OptionState> options;
  std::list<CommandState> subcommands;
};

namespace {

using detail::CommandState;
using detail::OptionState;

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

/// "--depth", for a flag with aliases too.
std::string name_of(const OptionState& state) { return state.option->get_name(); }

std::vector<std::string> subcommand_names(const CommandState& command) {
  std::vector<std::string> names;
  names.reserve(command.subcommands.size());
  for (const auto& sub : command.subcommands) names.push_back(sub.app->get_name());
  return names;
}

std::string usage_of(const CommandState& command) {
  std::string usage = command.path;
  if (!command.subcommands.empty()) usage += " " + join(subcommand_names(command), "|");
  for (const auto& state : command.options) {
    if (state.option->get_positional()) {
      usage += state.required ? " " + name_of(state) : " [" + name_of(state) + "]";
    } else if (state.required) {
      usage += " " + name_of(state) + " " + state.form;
    }
  }
  return usage + " [OPTIONS]";
}

Failure wrong_usage(const CommandState& command, const std::string& what) {
  return fail(Errc::kInvalidArgument, "{}; usage: {} (see {} --help)", what, usage_of(command),
              command.path);
}

/// The commands that the arguments name, outermost first.
std::vector<const CommandState*> chosen(const CommandState& root) {
  std::vector<const CommandState*> chain{&root};
  for (std::size_t level = 0; level < chain.size(); ++level) {
    for (const auto& sub : chain[level]->subcommands) {
      if (sub.app->parsed()) chain.push_back(&sub);
    }
  }
  return chain;
}

/// The end of an error about `typed`; empty if none of `names` is near it.
std::string suggestion(std::string_view typed, const std::vector<std::string>& names,
                       std::string_view prefix) {
  const auto nearest = nearest_word(typed, names);
  return nearest ? fmt::format("; the nearest valid one is '{}{}'", prefix, *nearest) : "";
}

std::string flag_suggestion(const CommandState& command, std::string_view typed) {
  std::vector<std::string> names;
  for (const CLI::Option* option : std::as_const(*command.app).get_options()) {
    names.insert(names.end(), option->get_lnames().begin(), option->get_lnames().end());
  }
  typed.remove_prefix(std::min(typed.find_first_not_of('-'), typed.size()));
  return suggestion(typed.substr(0, typed.find('=')), names, "--");
}

Result<> refuse_leftovers(const CommandState& command) {
  for (const std::string& word : command.app->remaining()) {
    if (word == "--") continue;
    const bool is_flag = word.size() > 1 && word.front() == '-';
    const char* kind = command.subcommands.empty() ? "unexpected argument" : "unknown command";
    return wrong_usage(command,
                       fmt::format("{} '{}'{}", is_flag ? "unknown flag" : kind, printable(word),
                                   is_flag ? flag_suggestion(command, word)
                                           : suggestion(word, subcommand_names(command), "")));
  }
  return {};
}

Result<> read_option(const CommandState& command, const OptionState& state) {
  const std::vector<std::string>& values = state.option->results();
  if (values.empty() && state.required) return wrong_usage(command, name_of(state) + " is missing");
  if (values.size() > 1 && !state.repeated) {
    return fail(Errc::kInvalidArgument, "{} is given {} times; give it once", name_of(state),
                values.size());
  }
  for (const std::string& value : values) {
    if (value.empty()) return wrong_usage(command, name_of(state) + " is empty");
    if (auto read = state.reader(value); !read) {
      return fail(read.error(), "{}", name_of(state));
    }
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

Result<> parse_and_run(const CommandState& root, int argc, char** argv) {
  try {
    root.app->parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::fputs(root.app->help().c_str(), stdout);
    return {};
  } catch (const CLI::CallForVersion& request) {
    std::puts(request.what());
    return {};
  } catch (const CLI::ParseError& error) {
    return wrong_usage(*chosen(root).back(), in_plain_words(printable(error.what())));
  }
  const auto chain = chosen(root);
  for (const CommandState* command : chain) {
    FARBLOCK_TRY(refuse_leftovers(*command));
    for (const auto& state : command->options) FARBLOCK_TRY(read_option(*command, state));
  }
  if (!chain.back()->action) return wrong_usage(*chain.back(), "a command is missing");
  return chain.back()->action();
}

}  // namespace

Option Option::required() const {
  state_->required = true;
  state_->option->description(state_->option->get_description() + " (required)");
  return *this;
}

Option Option::repeated() const {
  state_->repeated = true;
  if (state_->option->get_positional()) state_->option->expected(-1)->allow_extra_args();
  return *this;
}

bool Option::given() const { return state_->option->count() > 0; }

Command Command::subcommand(const std::string& name, const std::string& summary) {
  CommandState& sub = state_->subcommands.emplace_back();
  sub.app = state_->app->add_subcommand(name, summary);
  sub.app->group("Commands")->footer("");
  sub.path = state_->path + " " + name;
  return Command(&sub);
}

void Command::group(const std::string& heading) { state_->group = heading; }
void Command::footer(const std::string& text) { state_->app->footer(text); }
void Command::run(std::function<Result<>()> action) { state_->action = std::move(action); }
void Command::hold(std::shared_ptr<void> kept) { state_->kept.push_back(std::move(kept)); }

Option Command::flag(const std::string& names, bool& into, const std::string& help) {
  return flag(names, help, [&into](const std::string&) -> Result<> {
    into = true;
    return {};
  });
}

Option Command::flag(const std::string& names, const std::string& help, Reader reader) {
  CLI::Option* option = state_->app->add_flag(names)->description(help)->group(state_->group);
  option->disable_flag_override();
  return Option(
      &state_->options.emplace_back(OptionState{option, "", std::move(reader), false, true}));
}

Option Command::custom(const std::string& names, const std::string& form, const std::string& help,
                       Reader reader) {
  CLI::Option* option = state_->app->add_option(names)->description(help)->group(state_->group);
  option->take_all();
  if (!option->get_positional()) option->type_name(form);
  return Option(&state_->options.emplace_back(OptionState{option, form, std::move(reader)}));
}

int run_program(int argc, char** argv, void (*declare)(Command)) {
  CLI::App app("Remote disks at close to the speed of the link", "farblock");
  app.allow_extras()->require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("farblock {}", version()));
  app.get_formatter()->column_width(34);
  CommandState root{&app, "farblock"};
  declare(Command(&root));

  Result<> outcome = parse_and_run(root, argc, argv);
  if (outcome && (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)) {
    outcome = fail(Errc::kIo, "cannot write to standard output: {}", errno_error(errno).message);
  }
  if (outcome) return 0;
  std::fprintf(stderr, "%s: %s\n", chosen(root).back()->path.c_str(),
               service::one_line(service::without_keys(outcome.error().message)).c_str());
  return outcome.error().code == Errc::kInvalidArgument ? kWrongUsage : kFailure;
}

}  // namespace farblock::cli
