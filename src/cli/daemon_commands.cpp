// `farblock target` and `farblock bridge`.
#include "cli/commands.h"
#include "cli/print.h"
#include "cli/shared_flags.h"
#include "service/config/flags.h"
#include "service/daemon/service_user.h"

namespace farblock::cli {
namespace {

using RunDaemon = Result<> (*)(const service::Invocation&);

Result<> check_settings(const service::Invocation& invocation, RunDaemon run) {
  const auto user = service::become_service_user_for(invocation.config_file);
  FARBLOCK_TRY(user);
  Result<> checked = run(invocation);
  if (checked) {
    print_out("the settings are valid{}\n",
              user->empty() ? "" : " for the service's user " + *user);
  } else if (!user->empty() && checked.error().code != Errc::kInvalidArgument) {
    checked.error().message += fmt::format(
        " (checked as the service's user; give it its keys and volumes with `chown {}: FILE`)",
        *user);
  }
  return checked;
}

// Flags are only collected here: the daemon judges them with its file, and again at each reload.
void add_daemon(Command command, const service::Table& table, RunDaemon run) {
  auto& invocation = command.keep<service::Invocation>();
  command.text("--config", invocation.config_file, "FILE",
               "Settings in TOML; a flag replaces the key of its name");
  command.flag("--check", invocation.check_only, "Validate the settings, and exit");
  add_flags(command, table, [&flags = invocation.flags](const auto& setting, const auto& value) {
    if (flags.empty() || flags.back().key != setting.key) flags.push_back({.key = setting.key});
    if (!setting.repeated) flags.back().values.clear();  // A switch may be given twice.
    flags.back().values.push_back(value);
    return Result<>();
  });
  command.run([&invocation, run] {
    return invocation.check_only ? check_settings(invocation, run) : run(invocation);
  });
}

}  // namespace

void add_target(Command program) {
  Command command = program.subcommand("target", "Serve volumes");
  add_daemon(command, service::target_flags(), service::run_target);
  command.footer(
      "ADDRESS: tcp://HOST[:PORT], rdma://HOST[:PORT], ucx://HOST[:PORT] or shm:SOCKET;\n"
      "         any but shm and loopback, and any rdma, needs --key-file or --insecure\n"
      "SPEC:    ram:SIZE, file:PATH or rbd:POOL/IMAGE, then any of ,block-size=SIZE ,read-only\n"
      "         ,shared ,readers=KEY+KEY ,writers=KEY+KEY\n"
      "         for file: ,size=SIZE (creates a missing file) ,direct ,id=TEXT (says which\n"
      "                   volume it is) ,format=raw (even if it looks like another format)\n"
      "         for rbd:  ,conf=PATH ,user=NAME ,keyring=PATH ,open-timeout=SECONDS\n\n"
      "  farblock target --listen shm:t.sock --volume a=ram:1GiB --volume b=file:b.img,size=8GiB");
}

void add_bridge(Command program) {
  Command command = program.subcommand("bridge", "Offer remote volumes as vhost-user-blk disks");
  add_daemon(command, service::bridge_flags(), service::run_bridge);
  command.footer(
      "ADDRESS: tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://... or shm:SOCKET/VOLUME;\n"
      "         HOST:PORT means tcp, or rdma with --device\n\n"
      "  farblock bridge --storage-server tcp://127.0.0.1:7420/vm --vhost vm.sock");
}

}  // namespace farblock::cli
