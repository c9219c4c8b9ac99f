// Runs a bridge.
#include <algorithm>

#include "os/text/lists.h"
#include "service/config/bridge_settings.h"
#include "service/config/volume_conflicts.h"
#include "service/daemon/daemons.h"
#include "service/daemon/disk_set.h"
#include "service/daemon/lifecycle.h"

namespace farblock::service {
namespace {

Result<> serve_bridge(const Invocation& invocation, const BridgeSettings& settings,
                      CreatedFiles& created) {
  const ProcessSettings& process = settings.process;
  const LogCallback sink = prepare_process("bridge", invocation, process);
  log(sink, LogLevel::kInfo, "timeouts: control {:g} s, stop {:g} s",
      in_seconds(settings.bridge.control_timeout), in_seconds(settings.bridge.stop_timeout));
  for (const std::string& warning : settings.warnings) sink(LogLevel::kWarning, warning);
  DiskSet disks(invocation, sink);
  FARBLOCK_TRY(disks.start(settings, created));

  const auto addresses =
      texts_of(settings.bridge.disks, [](auto& one) { return "vhost:" + one.socket; });
  const auto reload = [&](const ReloadRequest& request) -> Result<Changes> {
    auto wanted = load_bridge(invocation);
    FARBLOCK_TRY(wanted);
    Changes changes{.needing_restart = needing_restart(process, wanted->process)};
    FARBLOCK_TRY(disks.update(std::move(*wanted), request, changes));
    return changes;
  };
  const auto stop = [&](Duration limit) { return disks.stop(limit); };
  const auto status = [&] { return Snapshot{os::now(), disks.status()}; };
  const auto resize = std::bind_front(&DiskSet::resize, &disks);
  return serve({"bridge", addresses, status, reload, stop, resize}, invocation, process, sink);
}

}  // namespace

Result<> run_bridge(const Invocation& invocation) {
  const auto settings = load_bridge(invocation);
  FARBLOCK_TRY(settings);
  FARBLOCK_TRY(check_conflicts(settings->local.volumes));
  if (invocation.check_only) return check_all_files(settings->local.volumes);
  CreatedFiles created;
  Result<> served = serve_bridge(invocation, *settings, created);
  if (!served) std::ranges::for_each(created, &CreatedFile::remove);
  if (OpenAttempt::threads_may_remain()) skip_destructors_at_exit();
  return served;
}

}  // namespace farblock::service
