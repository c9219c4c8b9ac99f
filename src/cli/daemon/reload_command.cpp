// `farblock reload`.
#include <filesystem>

#include "cli/commands.h"
#include "cli/daemon/found_daemons.h"
#include "cli/output.h"
#include "service/admin/admin_client.h"

namespace farblock::cli {
namespace {

// Opening new volumes and ending the sessions of old ones may take a daemon a minute.
constexpr Duration kReloadWithin = std::chrono::seconds(90);

struct ReloadFlags {
  std::string which;
  bool force = false;
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
};

bool is_process_id(const std::string& text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
}

bool is_same_file(const std::string& one, const std::string& other) {
  std::error_code ignored;
  return std::filesystem::equivalent(one, other, ignored) ||
         std::filesystem::absolute(one, ignored).lexically_normal() == other;
}

Failure nothing_to_reload(const std::string& which, const service::FoundDaemons& found) {
  const std::string what = which.empty()          ? "a configuration file or a pool"
                           : is_process_id(which) ? "process id " + which
                                                  : "the configuration file " + which;
  return fail(Errc::kNotFound, "no daemon of yours has {}; `farblock status` lists them{}",
              service::one_line(what), unreadable_folders_hint(found));
}

Result<> reload_daemons(const ReloadFlags& flags) {
  service::FoundDaemons found = service::find_daemons();
  const bool by_pid = is_process_id(flags.which);
  if (by_pid) {
    std::erase_if(found.sockets,
                  [&](const auto& daemon) { return std::to_string(daemon.pid) != flags.which; });
  }
  std::vector<std::string> failed;
  const auto report = [&](const service::AdminSocket& daemon, const Error& error) {
    print_out("{}: {}\n", daemon_title(daemon), error.message);
    failed.push_back(daemon_title(daemon));
  };

  std::vector<service::AdminSocket> chosen;
  const auto files = service::query_daemons(found.sockets, service::kConfigRequest, flags.timeout);
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (!files[i]) {
      if (files[i].error().code != Errc::kRefused) report(found.sockets[i], files[i].error());
      continue;
    }
    const std::string file = (*files[i])["config_file"].text();
    const bool has_files = !file.empty() || !(*files[i])["pool"].text().empty();
    const bool is_meant =
        flags.which.empty() ? has_files : !file.empty() && is_same_file(flags.which, file);
    if (by_pid || is_meant) chosen.push_back(found.sockets[i]);
  }
  if (chosen.empty() && failed.empty()) return nothing_to_reload(flags.which, found);

  const auto answers = service::query_daemons(
      chosen, flags.force ? service::kForcedReloadRequest : service::kReloadRequest, kReloadWithin);
  for (std::size_t i = 0; i < answers.size(); ++i) {
    if (answers[i]) {
      print_out("{}: {}\n", daemon_title(chosen[i]),
                service::one_line((*answers[i])["changes"].text()));
    } else {
      report(chosen[i], answers[i].error());
    }
  }
  if (failed.empty()) return {};
  return fail(Errc::kIo, "could not reload {}", join(failed, ", "));
}

}  // namespace

void add_reload(Command& program) {
  Command& command = program.subcommand("reload", "Make your daemons read their files again");
  auto& flags = command.keep<ReloadFlags>();
  command.argument("DAEMON", flags.which,
                   "Only the one with this process id or configuration file");
  command.toggle("force", flags.force, "Also remove RAM volumes that hold data or are in use");
  command.seconds("timeout", flags.timeout, "How long to wait for a sign of life (5)");
  command.footer = "A daemon whose file is wrong stays as it was, and the exit status is 1.";
  command.action = [&flags] { return reload_daemons(flags); };
}

}  // namespace farblock::cli
