// `farblock target` and `farblock bridge`.
#include "cli/commands.h"
#include "cli/output.h"
#include "service/config/bridge_settings.h"
#include "service/config/target_settings.h"
#include "service/daemon/daemons.h"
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

void add_daemon(Command& command, void (*declare)(service::SettingTable&, service::Invocation&),
                RunDaemon run) {
  auto& invocation = command.keep<service::Invocation>();
  declare(command, invocation);
  command.action = [&invocation, run] {
    return invocation.check_only ? check_settings(invocation, run) : run(invocation);
  };
}

}  // namespace

void add_target(Command& program) {
  Command& command = program.subcommand("target", "Serve volumes");
  add_daemon(command, service::declare_target_flags, service::run_target);
  command.footer =
      "ADDRESS: tcp://HOST[:PORT], rdma://HOST[:PORT], ucx://HOST[:PORT] or shm:SOCKET;\n"
      "         for NVMe hosts, nvme+tcp://HOST[:PORT] or nvme+rdma://HOST[:PORT] (port 4420);\n"
      "         any but shm and loopback, and any rdma, needs --key-file or --insecure\n"
      "SPEC:    ram:SIZE, file:PATH or rbd:POOL/IMAGE, then any of ,block-size=SIZE ,read-only\n"
      "         ,shared ,readers=KEY+KEY ,writers=KEY+KEY ,iops=COUNT ,bandwidth=SIZE\n"
      "         for NVMe: ,nqn=NQN (the volume's name) ,hosts=NQN+NQN (let in with no proof)\n"
      "         for file: ,size=SIZE (creates a missing file) ,direct ,id=TEXT (says which\n"
      "                   volume it is) ,format=raw (even if it looks like another format)\n"
      "         for rbd:  ,conf=PATH ,user=NAME ,keyring=PATH ,open-timeout=SECONDS\n\n"
      "  farblock target --listen shm:t.sock --volume a=ram:1GiB --volume b=file:b.img,size=8GiB";
}

void add_bridge(Command& program) {
  Command& command = program.subcommand("bridge", "Offer volumes as vhost-user-blk disks");
  add_daemon(command, service::declare_bridge_flags, service::run_bridge);
  command.footer =
      "ADDRESS: tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://... or shm:SOCKET/VOLUME;\n"
      "         HOST:PORT means tcp, or rdma with --device;\n"
      "         or, with no target, file:PATH, ram:SIZE or rbd:POOL/IMAGE, with the options\n"
      "         that `farblock target --help` lists, except readers and writers\n\n"
      "  farblock bridge --disk vm.sock=file:vm.img,size=8GiB\n"
      "  farblock bridge --storage-server tcp://127.0.0.1:7420/vm --vhost vm.sock";
}

}  // namespace farblock::cli
