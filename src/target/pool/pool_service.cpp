#include "target/pool/pool_service.h"

#include <algorithm>
#include <condition_variable>

#include "os/error.h"
#include "os/text/lists.h"
#include "target/pool/pool_action.h"
#include "target/pool/pool_jobs.h"
#include "target/pool/pool_refresher.h"

namespace farblock::target {
namespace {

// How long each waits for the pool's storage.
constexpr Duration kClientPatience = std::chrono::seconds(3);
constexpr Duration kStartPatience = std::chrono::seconds(10);
constexpr Duration kReloadPatience = std::chrono::seconds(10);
constexpr Duration kStatusPatience = std::chrono::milliseconds(250);

constexpr std::size_t kMaxNamesInAReport = 8;

// Calls `request` with a PoolRefresher::Done, and waits for that.
Result<> await_reading(const auto& request, const std::stop_token& stop = {}) {
  struct Answer {
    std::mutex mutex;
    std::condition_variable_any given;
    std::optional<Result<>> outcome;
  };
  const auto answer = std::make_shared<Answer>();
  request([answer](const Result<>& outcome) {
    const std::lock_guard lock(answer->mutex);
    answer->outcome = outcome;
    answer->given.notify_all();
  });
  std::unique_lock lock(answer->mutex);
  answer->given.wait(lock, stop, [&] { return answer->outcome.has_value(); });
  return answer->outcome.value_or(fail(Errc::kCancelled, "the target is stopping"));
}

void refresh_name(PoolRefresher& refresher, const volume::Pool& pool, const std::string& name,
                  PoolRefresher::Done done) {
  if (name.empty()) return refresher.scan(kClientPatience, std::move(done));
  if (!pool.check_name(name)) return done({});
  refresher.look_up(name, kClientPatience, std::move(done));
}

std::vector<std::string> first_few(std::vector<std::string> items) {
  if (items.size() <= kMaxNamesInAReport) return items;
  const std::size_t more = items.size() - kMaxNamesInAReport;
  items.resize(kMaxNamesInAReport);
  items.push_back(fmt::format("and {} more", more));
  return items;
}

std::vector<std::string> only_in(const std::vector<std::string>& these,
                                 const std::vector<std::string>& others) {
  std::vector<std::string> names;
  std::ranges::set_difference(these, others, std::back_inserter(names));
  return names;
}

bool may_pass(Errc code) {
  return code == Errc::kTimedOut || code == Errc::kRefused || code == Errc::kDisconnected;
}

}  // namespace

PoolService::PoolService(std::shared_ptr<volume::Pool> pool, PoolConfig config, LogCallback log)
    : pool_(std::move(pool)),
      log_(std::move(log)),
      catalog_(std::make_shared<PoolCatalog>(pool_, log_)),
      refresher_(std::make_shared<PoolRefresher>(catalog_)),
      jobs_(std::make_shared<PoolJobs>([this](const PoolCommand& command,
                                              exports::CopyProgress& progress,
                                              const std::stop_token& stop) {
        return PoolAction{*pool_, *catalog_, *volumes_, log_, command, progress, stop}.run();
      })),
      policy_{std::move(config)} {}

void PoolService::set_access(const AccessConfig& access) {
  const std::lock_guard lock(policy_mutex_);
  policy_.key_names.clear();
  for (const NamedKey& key : access.keys) policy_.key_names.insert(key.name);
  policy_.insecure = access.insecure;
  policy_.configured_hosts.clear();
  for (const auto& [name, nvme] : access.nvme) policy_.configured_hosts[name] = nvme.hosts;
  catalog_->set_policy(policy_);
}

Result<> PoolService::start(ControlThread& control, OnDemandVolumes::Setup setup) {
  setup.look_up = [refresher = refresher_, pool = pool_](const std::string& name,
                                                         PoolRefresher::Done done) {
    refresh_name(*refresher, *pool, name, std::move(done));
  };
  setup.spec_of = [pool = pool_](const volume::PoolEntry& entry) { return pool->spec_of(entry); };
  // An opening may wait for another target, which may delete the volume and make a new one.
  setup.confirm = [pool = pool_](const volume::PoolEntry& entry) -> Result<> {
    const auto found = pool->find(entry.name);
    FARBLOCK_TRY(found);
    const std::optional<volume::PoolEntry>& now = *found;
    if (now && now->settings.id == entry.settings.id) return {};
    if (now && !now->problem.empty()) return fail(Errc::kRefused, "{}", now->problem);
    return fail(Errc::kRefused, "it was replaced while it was being opened");
  };
  volumes_ = std::make_unique<OnDemandVolumes>(control, std::move(setup));
  catalog_->offer_to(volumes_.get());
  pool_->exclude_files(catalog_->policy()->config.excluded_files);
  const bool was_served = pool_->was_served();
  const Result<> read = scan_and_wait(kStartPatience, {});
  // A pool that has never been read may be a mistake in the settings. Always kIo, because
  // kInvalidArgument would report wrong usage for a problem of the storage.
  if (!read && !was_served && !may_pass(read.error().code)) {
    return fail(Errc::kIo, "pool {}: {}", pool_->name(), read.error().message);
  }
  const std::vector<std::string> names = catalog_->take_summary().names;
  const std::size_t count = names.size();
  if (read) {
    log(log_, LogLevel::kInfo, "pool {}: {} volume{}", pool_->name(), count, count == 1 ? "" : "s");
  } else {
    log(log_, LogLevel::kWarning, "pool {} is served once it can be read", pool_->name());
  }
  warn_if_unmanaged();
  warn_of_hidden(names);
  return {};
}

PoolService::Reloaded PoolService::reload(PoolConfig config, const std::stop_token& stop) {
  Reloaded reloaded;
  const PoolCatalog::Summary before = catalog_->take_summary();
  pool_->exclude_files(config.excluded_files);
  {
    const std::lock_guard lock(policy_mutex_);
    if (config.managers != policy_.config.managers) {
      reloaded.changes.emplace_back("changed the pool's managers");
    }
    if (config.defaults != policy_.config.defaults) {
      reloaded.changes.emplace_back("changed the pool's defaults");
    }
    policy_.config = std::move(config);
    catalog_->set_policy(policy_);
  }
  warn_if_unmanaged();
  pool_->expire_cache();
  const Result<> read = scan_and_wait(kReloadPatience, stop);
  const PoolCatalog::Summary now = catalog_->take_summary();
  warn_of_hidden(now.names);
  reloaded.failures = first_few(now.damaged);
  if (!read) {
    reloaded.failures.push_back(fmt::format("pool {}: {}", pool_->name(), read.error().message));
  }
  const auto note = [&](const char* what, const std::vector<std::string>& names) {
    if (!names.empty()) reloaded.changes.push_back(what + join(first_few(names), " "));
  };
  // A client's look-up may have applied an edit already.
  std::vector<std::string> edited;
  std::ranges::set_union(before.edited, now.edited, std::back_inserter(edited));
  note("applied the settings of ", edited);
  note("the pool now has ", only_in(now.names, before.names));
  note("the pool no longer has ", only_in(before.names, now.names));
  return reloaded;
}

void PoolService::add_to(Status& status) {
  // Whoever watches a target is shown outside changes in the end, with no timer of its own.
  if (!catalog_->problem().empty()) {
    static_cast<void>(scan_and_wait(kStatusPatience, {}));
  } else {
    if (refresher_->is_scan_due()) refresher_->scan(kStatusPatience, [](const Result<>&) {});
    static_cast<void>(await_reading(
        [&](PoolRefresher::Done done) { refresher_->measure(kStatusPatience, std::move(done)); }));
  }
  PoolStatus& pool = status.pool.emplace(PoolStatus{pool_->name(), problem()});
  pool.jobs = jobs_->status();
  const auto measured = space();
  if (!measured) return;
  pool.used_bytes = measured->used_bytes;
  pool.free_bytes = measured->free_bytes;
  for (exports::VolumeStatus& volume : status.volumes) {
    if (volume.in_pool && !volume.free_bytes) volume.free_bytes = measured->free_bytes;
  }
}

Result<> PoolService::stop(TimePoint deadline) {
  jobs_->stop();
  if (jobs_->wait_until_idle(deadline)) return {};
  return fail(Errc::kTimedOut,
              "the storage of pool {} has held up a command; its volume is whole or absent",
              pool_->name());
}

void PoolService::halt() {
  static_cast<void>(stop(TimePoint::max()));
  catalog_->offer_to(nullptr);
}

void PoolService::submit(PoolCommand command, Callbacks callbacks) {
  const auto policy = catalog_->policy();
  Result<> checked =
      policy->is_manager(command.key_name) ? pool_->check_name(command.name) : Result<>();
  if (checked) checked = policy->check(command);
  if (!checked) return callbacks.done(fail(checked.error()));
  jobs_->submit(std::move(command), std::move(callbacks));
}

void PoolService::refresh(std::string name, std::function<void()> done) {
  refresh_name(*refresher_, *pool_, name, [then = std::move(done)](const Result<>&) { then(); });
}

std::string PoolService::problem() const {
  std::string problem = catalog_->problem();
  const Duration waited = refresher_->longest_reading();
  if (!problem.empty() || waited < kClientPatience) return problem;
  return fmt::format("its storage has not answered for {:.0f} s", in_seconds(waited));
}

bool PoolService::is_manager(const std::string& key_name) const {
  return catalog_->policy()->is_manager(key_name);
}

std::optional<volume::PoolSpace> PoolService::space() const { return catalog_->space(); }

Result<> PoolService::scan_and_wait(Duration patience, const std::stop_token& stop) {
  return await_reading(
      [&](PoolRefresher::Done done) { refresher_->scan(patience, std::move(done)); }, stop);
}

void PoolService::warn_of_hidden(const std::vector<std::string>& names) {
  const std::lock_guard lock(policy_mutex_);
  std::vector<std::string> hidden;
  std::ranges::set_intersection(names, policy_.config.configured_names, std::back_inserter(hidden));
  for (const std::string& name : only_in(hidden, hidden_)) {
    log(log_, LogLevel::kWarning,
        "the configured volume {} hides the pool's volume of that name; rename one", name);
  }
  hidden_ = std::move(hidden);
}

void PoolService::warn_if_unmanaged() const {
  const auto policy = catalog_->policy();
  if (policy->key_names.empty() || !policy->config.managers.empty()) return;
  log(log_, LogLevel::kWarning,
      "pool {} names no managers, so no key may create, snapshot or delete; add managers to it",
      pool_->name());
}

}  // namespace farblock::target
