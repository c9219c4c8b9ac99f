#include "service/daemon/pool_slot.h"

#include <algorithm>
#include <set>

#include "service/config/volume_conflicts.h"

namespace farblock::service {

Result<std::shared_ptr<target::PoolService>> PoolSlot::open(const TargetSettings& settings,
                                                            const std::string& state_folder,
                                                            const LogCallback& sink) {
  running_ = settings.pool;
  if (!running_) return nullptr;
  auto pool = volume::open_pool(running_->spec, state_folder, sink);
  if (!pool) return fail(Errc::kIo, "pool {}: {}", name_of(running_->spec), pool.error().message);
  service_ =
      std::make_shared<target::PoolService>(std::move(*pool), config_of(*running_, settings), sink);
  return service_;
}

Result<> PoolSlot::check_reload(const TargetSettings& wanted, target::VolumeHost& host) const {
  const auto is_new = [&](const VolumeSettings& volume) {
    return !configured_.contains(volume.name);
  };
  if (!running_ || std::ranges::none_of(wanted.volumes, is_new)) return {};
  for (const exports::VolumeStatus& served : host.status().volumes) {
    if (!served.in_pool || (served.sessions.empty() && !served.claim)) continue;
    const auto volume = std::ranges::find(wanted.volumes, served.name, &VolumeSettings::name);
    if (volume == wanted.volumes.end()) continue;
    return fail(Errc::kBusy,
                "{} {}: that would cut off the clients of the pool's volume of this name; choose "
                "another name, or run `farblock reload --force`",
                volume->location, volume->name);
  }
  return {};
}

void PoolSlot::reload(const TargetSettings& wanted, const std::stop_token& stop, Changes& changes) {
  if (!running_) {
    if (wanted.pool) changes.needing_restart.emplace_back("pool");
    return;
  }
  const ConfiguredPool next = wanted.pool.value_or(ConfiguredPool());
  if (next.spec != running_->spec) changes.needing_restart.emplace_back("pool");
  if (name_of(next.spec) == name_of(running_->spec) &&
      next.spec.rbd.conf == running_->spec.rbd.conf) {
    running_->managers = next.managers;
    running_->defaults = next.defaults;
  } else {
    // Rights that are meant for other storage must not expose this one. They can only be taken.
    const auto keep_only = [](std::vector<std::string>& names, const auto&... lists) {
      std::erase_if(names, [&](const std::string& name) {
        return ((std::ranges::count(lists, name) == 0) && ...);
      });
    };
    keep_only(running_->managers, next.managers);
    keep_only(running_->defaults.readers, next.defaults.readers, next.defaults.writers);
    keep_only(running_->defaults.writers, next.defaults.writers);
  }
  const auto reloaded = service_->reload(config_of(*running_, wanted), stop);
  std::ranges::copy(reloaded.changes, std::back_inserter(changes.made));
  std::ranges::copy(reloaded.failures, std::back_inserter(changes.failures));
}

target::PoolConfig PoolSlot::config_of(const ConfiguredPool& pool, const TargetSettings& settings) {
  std::set<std::string> names;
  for (const VolumeSettings& volume : settings.volumes) {
    names.insert(volume.name);
    const auto [first, end] = configured_.equal_range(volume.name);
    const auto is_known = [&](const auto& each) {
      return is_same_storage(each.second, volume.spec);
    };
    if (std::none_of(first, end, is_known)) configured_.emplace(volume.name, volume.spec);
  }
  std::erase_if(configured_, [&](const auto& each) { return !names.contains(each.first); });

  target::PoolConfig config{pool.managers, pool.defaults, settings.own_files};
  config.configured_names.assign(names.begin(), names.end());
  for (const auto& [name, spec] : configured_) {
    for (const std::string& path : {spec.path, spec.rbd.conf, spec.rbd.keyring}) {
      if (!path.empty()) config.excluded_files.push_back(path);
    }
    if (spec.kind == volume::Kind::kRbd && spec.rbd.pool == pool.spec.rbd.pool &&
        spec.rbd.name_space == pool.spec.rbd.name_space) {
      config.excluded_names.insert(spec.rbd.image);
    }
  }
  return config;
}

}  // namespace farblock::service
