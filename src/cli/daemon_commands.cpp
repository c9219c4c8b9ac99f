// `farblock target` and `farblock bridge`.
#include "cli/commands.h"
#include "cli/shared_flags.h"
#include "service/flags.h"

namespace farblock::cli {
namespace {

void add_process_flags(Command command, std::vector<unsigned>& cpus, LogLevel& log_level) {
  command.count("--cpu", cpus, "One worker, pinned to this core; repeatable (up to 4, unpinned)");
  command.choice("--log-level", log_level, "The least that is logged (info)",
                 {{"debug", LogLevel::kDebug},
                  {"info", LogLevel::kInfo},
                  {"warning", LogLevel::kWarning},
                  {"error", LogLevel::kError}});
}

template <typename Flags, typename Run>
void run_daemon(Command command, const Flags& flags, Run run) {
  command.run([&flags, run]() -> Result<> {
    const auto settings = service::settings_from(flags);
    FARBLOCK_TRY(settings);
    return run(*settings);
  });
}

}  // namespace

void add_target(Command program) {
  Command command = program.subcommand("target", "Serve volumes");
  auto& flags = command.keep<service::TargetFlags>();
  service::TargetSettings& settings = flags.settings;
  command.text("--listen", settings.listen, "ADDRESS",
               "Where to listen; repeatable (tcp://127.0.0.1:7420)");
  command.typed("--volume", settings.volumes, "NAME=SPEC", "A volume to serve; repeatable",
                service::parse_volume);
  add_process_flags(command, settings.cpus, settings.log_level);
  add_rdma_flags(command, settings.fabric);

  command.group("As in DOCA's target_rdma");
  command.count("--listen-port", flags.listen_port,
                "Listen on this port of every address: tcp, or rdma with --device");
  command.count("--block-count", flags.block_count,
                "Blocks of the RAM volume that is served when there is no --volume (128)", 1);
  command.typed("--block-size", flags.block_size_bytes, "SIZE", "That volume's block size (4096)",
                volume::parse_block_size);
  command.text("--binary-content", flags.binary_content, "FILE", "The RAM volume's first content");

  command.footer(
      "ADDRESS: tcp://HOST[:PORT], rdma://HOST[:PORT], ucx://HOST[:PORT] or shm:SOCKET\n"
      "SPEC:    ram:SIZE or file:PATH, then any of ,size=SIZE (creates a missing file)\n"
      "         ,block-size=SIZE ,direct ,read-only ,shared\n\n"
      "  farblock target --listen shm:t.sock --volume scratch=ram:1GiB --volume vm=file:vm.img");
  run_daemon(command, flags, service::run_target);
}

void add_bridge(Command program) {
  Command command = program.subcommand("bridge", "Offer remote volumes as vhost-user-blk disks");
  auto& flags = command.keep<service::BridgeFlags>();
  bridge::Settings& settings = flags.settings.bridge;
  command.text("--storage-server", flags.storage_servers, "ADDRESS",
               "The volume; repeat it for other paths to the same one");
  command.text("--vhost", flags.vhost_socket, "SOCKET", "Where that volume is offered");
  command.typed("--disk", settings.disks, "SOCKET=ADDRESS",
                "A disk, with other paths after commas; repeatable", service::parse_disk);
  command.flag("--force", settings.force, "Take each volume from its present writer");
  command.seconds("--control-timeout", settings.control_timeout,
                  "For connecting, and for each control step (5)");
  command.seconds("--io-timeout", settings.io_timeout,
                  "How long requests wait for a lost target (0: without limit)", Zero::kAllowed);
  command.seconds("--stop-timeout", settings.stop_timeout,
                  "How long a client that stops a ring waits for its requests (60)");
  add_process_flags(command, settings.cpus, flags.settings.log_level);
  add_rdma_flags(command, settings.fabric);

  command.group("As in DOCA's comch_to_rdma_zero_copy");
  command.text("--command-channel-name", flags.command_channel_name, "NAME",
               "In place of --vhost: a socket in the runtime folder (doca_storage_comch)");
  command.text("-r,--representor", flags.representor, "DEVICE", "Accepted, and of no effect");

  command.footer(
      "ADDRESS: tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://... or shm:SOCKET/VOLUME;\n"
      "         HOST:PORT means tcp, or rdma with --device\n\n"
      "  farblock bridge --storage-server tcp://127.0.0.1:7420/vm --vhost vm.sock");
  run_daemon(command, flags, service::run_bridge);
}

}  // namespace farblock::cli
