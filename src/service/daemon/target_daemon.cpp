// Runs a target.
#include <algorithm>

#include "os/text/lists.h"
#include "service/config/exposure.h"
#include "service/config/target_settings.h"
#include "service/config/volume_conflicts.h"
#include "service/daemon/daemons.h"
#include "service/daemon/lifecycle.h"
#include "service/daemon/nvme_announcer.h"
#include "service/daemon/pool_slot.h"
#include "service/daemon/volume_set.h"
#include "target/target.h"

namespace farblock::service {
namespace {

// Keeps the host, because a wildcard reaches further than the address that its listener reports.
std::string with_bound_port(const std::string& requested, const std::string& actual) {
  if (!requested.ends_with(":0")) return requested;
  return requested.substr(0, requested.rfind(':')) + actual.substr(actual.rfind(':'));
}

// A wildcard listener reports only one of its addresses, so the requested address is logged too.
void log_listeners(const TargetSettings& settings, const std::vector<std::string>& actual,
                   const LogCallback& sink) {
  const std::vector<std::string>& requested = settings.listen;
  std::vector<std::string> bound;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    bound.push_back(with_bound_port(requested[i], actual[i]));
    log(sink, LogLevel::kInfo, "listening on {}{}", actual[i],
        actual[i] == requested[i] ? "" : fmt::format(" (asked for {})", requested[i]));
  }
  const auto names = texts_of(settings.access.keys, &NamedKey::name);
  if (!names.empty()) log(sink, LogLevel::kInfo, "keys: {}", join(names, ", "));
  log_protection(bound, !names.empty(), sink);
}

Result<std::unique_ptr<target::Target>> start_target(const TargetSettings& settings,
                                                     const Invocation& invocation,
                                                     VolumeSet& volumes, PoolSlot& pool,
                                                     CreatedFiles& created,
                                                     const LogCallback& sink) {
  const bool has_pool = settings.pool.has_value();
  const std::string state_folder = find_state_folder(settings, invocation, sink, has_pool);
  auto opened = volumes.open(settings, state_folder, created, has_pool);
  FARBLOCK_TRY(opened);
  auto pool_service = pool.open(settings, state_folder, sink);
  FARBLOCK_TRY(pool_service);
  block_stop_signals();
  return target::Target::start({.listen = settings.listen,
                                .volumes = std::move(*opened),
                                .access = settings.access,
                                .sockets = settings.process.sockets,
                                .cpus = settings.process.cpus,
                                .busy_poll = settings.process.busy_poll,
                                .fabric = settings.process.fabric,
                                .state_folder = state_folder,
                                .log = sink,
                                .pool = std::move(*pool_service)});
}

Result<> serve_target(const Invocation& invocation, const TargetSettings& settings,
                      CreatedFiles& created) {
  const LogCallback sink = prepare_process("target", invocation, settings.process);
  // These two outlive the threads of `volumes`, which use them.
  std::unique_ptr<target::Target> target;
  std::unique_ptr<NvmeAnnouncer> announcer;
  VolumeSet volumes(sink, "ADDRESS/");
  PoolSlot pool;
  FARBLOCK_TRY(assign(target, start_target(settings, invocation, volumes, pool, created, sink)));
  log_listeners(settings, target->addresses(), sink);
  announcer = std::make_unique<NvmeAnnouncer>(*target, !settings.access.keys.empty(), sink);
  FARBLOCK_TRY(volumes.start_retrying(*announcer));

  const auto reload = [&](const ReloadRequest& request) -> Result<Changes> {
    const auto wanted = load_target(invocation);
    FARBLOCK_TRY(wanted);
    if (!request.force) FARBLOCK_TRY(pool.check_reload(*wanted, *target));
    const auto additions = volumes.open_new(*wanted, request);
    FARBLOCK_TRY(additions);
    Changes changes;
    volumes.commit(
        *wanted, *additions, request.stop, changes,
        [&](const target::AccessConfig& access) { return announcer->set_access(access); });
    pool.reload(*wanted, request.stop, changes);
    for (std::string& name : needing_restart(settings.process, wanted->process)) {
      changes.needing_restart.push_back(std::move(name));
    }
    return changes;
  };
  const auto stop = [&](Duration limit) {
    volumes.stop_retrying();
    return target->stop(limit);
  };
  const auto status = [&] {
    const TimePoint now = os::now();
    target::Status served = volumes.status();
    NvmeStatus nvme = announcer->nvme_status(served);
    return Snapshot{now, std::move(served), std::move(nvme)};
  };
  const std::string pool_name = settings.pool ? name_of(settings.pool->spec) : "";
  return serve({"target", target->addresses(), status, reload, stop, {}, pool_name}, invocation,
               settings.process, sink);
}

}  // namespace

Result<> run_target(const Invocation& invocation) {
  const auto settings = load_target(invocation);
  FARBLOCK_TRY(settings);
  FARBLOCK_TRY(check_conflicts(settings->volumes));
  if (invocation.check_only && settings->pool) FARBLOCK_TRY(check_pool_files(*settings->pool));
  if (invocation.check_only) return check_all_files(settings->volumes);
  CreatedFiles created;
  Result<> served = serve_target(invocation, *settings, created);
  if (!served) std::ranges::for_each(created, &CreatedFile::remove);
  if (settings->pool || OpenAttempt::threads_may_remain()) skip_destructors_at_exit();
  return served;
}

}  // namespace farblock::service
