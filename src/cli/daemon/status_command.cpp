// `farblock status`.
#include <algorithm>
#include <filesystem>
#include <vector>

#include "cli/commands.h"
#include "cli/daemon/found_daemons.h"
#include "cli/daemon/status_text.h"
#include "cli/output.h"
#include "initiator/address.h"
#include "os/text/lists.h"
#include "service/admin/admin_client.h"

namespace farblock::cli {
namespace {

struct StatusFlags {
  std::string volume;
  bool json = false;
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
};

// A bridge's disk is meant by its socket, or by the name of its volume.
bool is_disk_of(const Json& disk, const std::string& name) {
  const std::filesystem::path socket = disk["socket"].text();
  if (socket == name || socket.filename() == name) return true;
  return std::ranges::any_of(disk["addresses"].items(), [&](const Json& address) {
    const auto parsed = initiator::DiskAddress::parse(address.text());
    return parsed && parsed->volume == name;
  });
}

// Returns false if the daemon has nothing of that name.
bool narrow(Json& daemon, const std::string& name) {
  const bool is_bridge = !daemon["disks"].is_null();
  const char* const list = is_bridge ? "disks" : "volumes";
  Json kept = Json::array();
  for (const Json& entry : daemon[list].items()) {
    if (is_bridge ? is_disk_of(entry, name) : entry["name"].text() == name) kept.push(entry);
  }
  daemon.set(list, kept);
  return !kept.items().empty();
}

Result<> show_status(const StatusFlags& flags) {
  // A name has no slash, but users paste addresses.
  const auto address = initiator::DiskAddress::parse(flags.volume);
  const std::string name = address && !address->volume.empty() ? address->volume : flags.volume;
  const service::FoundDaemons found = service::find_daemons();
  const auto answers =
      service::query_daemons(found.sockets, service::kStatusRequest, flags.timeout);
  Json daemons = Json::array();
  std::vector<std::string> silent;
  for (std::size_t i = 0; i < answers.size(); ++i) {
    const service::AdminSocket& daemon = found.sockets[i];
    if (answers[i]) {
      Json answer = *answers[i];
      if (name.empty() || narrow(answer, name)) daemons.push(answer);
    } else if (answers[i].error().code != Errc::kRefused) {
      daemons.push(Json::object(
          {{"kind", daemon.kind}, {"pid", daemon.pid}, {"error", answers[i].error().message}}));
      silent.push_back(daemon_title(daemon));
    }
  }

  const std::vector<Json> all = daemons.items();
  if (all.empty() && !name.empty()) {
    return fail(Errc::kNotFound,
                "no daemon of yours on this machine has a volume or disk '{}'; `farblock status` "
                "shows them all{}",
                printable(name), unreadable_folders_hint(found));
  }
  if (flags.json) {
    Json::object({{"daemons", daemons}}).print();
  } else if (all.empty()) {
    print_out("no daemon of yours is running{}\n", unreadable_folders_hint(found));
  } else {
    for (const Json& daemon : all) {
      if (&daemon != all.data()) print_out("\n");
      print_daemon(daemon, !name.empty());
    }
  }
  if (silent.empty()) return {};
  return fail(Errc::kIo, "no status from {}", join(silent, ", "));
}

}  // namespace

void add_status(Command& program) {
  Command& command = program.subcommand("status", "Show what your targets and bridges are doing");
  auto& flags = command.keep<StatusFlags>();
  command.argument("VOLUME", flags.volume, "Show only this volume, or the disk with this socket");
  command.toggle("json", flags.json, "Print JSON");
  command.seconds("timeout", flags.timeout, "How long to wait for the daemons (5)");
  command.footer = "Rates are measured over half a second. Root also sees the system's daemons.";
  command.action = [&flags] { return show_status(flags); };
}

}  // namespace farblock::cli
