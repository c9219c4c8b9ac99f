// Runs a target.
#include <algorithm>

#include "os/process/folders.h"
#include "os/text/lists.h"
#include "service/config/exposure.h"
#include "service/config/volume_conflicts.h"
#include "service/daemon/daemons.h"
#include "service/daemon/lifecycle.h"
#include "service/daemon/volume_set.h"

namespace farblock::service {
namespace {

std::string find_state_folder(const LogCallback& sink) {
  auto folder = os::state_folder();
  if (!folder) {
    const std::string why = folder.error().message;
    folder = os::fallback_state_folder();
    log(sink, LogLevel::kWarning, "{}{}", why,
        folder ? "; until then the state is kept in /var/tmp, which the system may clean" : "");
  }
  if (!folder) {
    log(sink, LogLevel::kWarning, "volumes and their writers will be forgotten at a restart: {}",
        folder.error().message);
    return "";
  }
  log(sink, LogLevel::kInfo, "state folder: {}", *folder);
  return *folder;
}

// A wildcard listener reports only one of its addresses, so the requested address is logged too.
void log_listeners(const TargetSettings& settings, const std::vector<std::string>& actual,
                   const LogCallback& sink) {
  const std::vector<std::string>& requested = settings.listen;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    log(sink, LogLevel::kInfo, "listening on {}{}", actual[i],
        actual[i] == requested[i] ? "" : fmt::format(" (asked for {})", requested[i]));
  }
  const auto names = texts_of(settings.access.keys, &NamedKey::name);
  if (!names.empty()) log(sink, LogLevel::kInfo, "keys: {}", join(names, ", "));
  log_protection(requested, !names.empty(), sink);
}

Result<std::unique_ptr<target::Target>> start_target(const TargetSettings& settings, bool has_file,
                                                     VolumeSet& volumes, const LogCallback& sink) {
  const auto persists = [](const auto& volume) { return volume.spec.kind != volume::Kind::kRam; };
  // A reload may bring the first volume that has state.
  const bool has_state = has_file || std::ranges::any_of(settings.volumes, persists);
  const std::string state_folder = has_state ? find_state_folder(sink) : "";
  auto opened = volumes.open(settings, state_folder);
  FARBLOCK_TRY(opened);
  block_stop_signals();
  return target::Target::start({.listen = settings.listen,
                                .volumes = std::move(*opened),
                                .access = settings.access,
                                .sockets = settings.process.sockets,
                                .cpus = settings.process.cpus,
                                .busy_poll = settings.process.busy_poll,
                                .fabric = settings.process.fabric,
                                .state_folder = state_folder,
                                .log = sink});
}

Result<> serve_target(const Invocation& invocation, const TargetSettings& settings) {
  const LogCallback sink = prepare_process("target", invocation, settings.process);
  std::unique_ptr<target::Target> target;  // Outlives the threads of `volumes`, which use it.
  VolumeSet volumes(sink);
  FARBLOCK_TRY(
      assign(target, start_target(settings, !invocation.config_file.empty(), volumes, sink)));
  log_listeners(settings, target->addresses(), sink);
  FARBLOCK_TRY(volumes.start_retrying(*target));

  const auto reload = [&](const ReloadRequest& request) -> Result<Changes> {
    const auto wanted = load_target(invocation);
    FARBLOCK_TRY(wanted);
    auto changes = volumes.update(*wanted, request);
    FARBLOCK_TRY(changes);
    for (std::string& name : needing_restart(settings.process, wanted->process)) {
      changes->needing_restart.push_back(std::move(name));
    }
    return changes;
  };
  const auto stop = [&](Duration limit) {
    volumes.stop_retrying();
    return target->stop(limit);
  };
  const auto status = [&] { return Snapshot{os::now(), volumes.status()}; };
  return serve({"target", target->addresses(), status, reload, stop}, invocation, settings.process,
               sink);
}

}  // namespace

Result<> run_target(const Invocation& invocation) {
  const auto settings = load_target(invocation);
  FARBLOCK_TRY(settings);
  FARBLOCK_TRY(check_conflicts(settings->volumes));
  if (invocation.check_only) {
    for (const VolumeSettings& volume : settings->volumes) FARBLOCK_TRY(check_files(volume));
    return check_files_differ(settings->volumes);
  }
  Result<> served = serve_target(invocation, *settings);
  if (OpenAttempt::threads_may_remain()) skip_destructors_at_exit();
  return served;
}

}  // namespace farblock::service
