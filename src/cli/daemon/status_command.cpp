// `farblock status`.
#include "cli/commands.h"
#include "cli/daemon/found_daemons.h"
#include "cli/daemon/status_output.h"
#include "cli/output.h"
#include "service/admin/admin_client.h"

namespace farblock::cli {
namespace {

struct StatusFlags {
  bool json = false;
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
};

Result<> show_status(const StatusFlags& flags) {
  const service::FoundDaemons found = service::find_daemons();
  const auto answers =
      service::query_daemons(found.sockets, service::kStatusRequest, flags.timeout);
  Json daemons = Json::array();
  std::vector<std::string> silent;
  for (std::size_t i = 0; i < answers.size(); ++i) {
    const service::AdminSocket& daemon = found.sockets[i];
    if (answers[i]) {
      daemons.push(*answers[i]);
    } else if (answers[i].error().code != Errc::kRefused) {
      daemons.push(Json::object(
          {{"kind", daemon.kind}, {"pid", daemon.pid}, {"error", answers[i].error().message}}));
      silent.push_back(daemon_title(daemon));
    }
  }

  if (flags.json) {
    Json::object({{"daemons", daemons}}).print();
  } else if (const std::vector<Json> all = daemons.items(); all.empty()) {
    print_out("no daemon of yours is running{}\n", unreadable_folders_hint(found));
  } else {
    print_daemons(all);
  }
  if (silent.empty()) return {};
  return fail(Errc::kIo, "no status from {}", join(silent, ", "));
}

}  // namespace

void add_status(Command& program) {
  Command& command = program.subcommand("status", "Show what your targets and bridges are doing");
  auto& flags = command.keep<StatusFlags>();
  command.toggle("json", flags.json, "Print JSON");
  command.seconds("timeout", flags.timeout, "How long to wait for the daemons (5)");
  command.footer = "Rates are measured over half a second. Root also sees the system's daemons.";
  command.action = [&flags] { return show_status(flags); };
}

}  // namespace farblock::cli
