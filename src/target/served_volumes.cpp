#include "target/served_volumes.h"

#include <future>

#include "export/on_demand/on_demand.h"
#include "os/error.h"
#include "volume/cluster_lock.h"

namespace farblock::target {

Result<> ServedVolumes::add(NamedVolume named) {
  const std::lock_guard lock(changing_);
  if (const auto found = volumes_.find(named.name); found != volumes_.end() && found->second) {
    return fail(Errc::kInvalidArgument, "two volumes are named {}", named.name);
  }
  if (!named.volume) {
    volumes_[named.name] = nullptr;
    control_.call(
        [&](ControlPlane& control) { control.volumes.announce(named.name, named.why_not_open); });
    return {};
  }
  const auto exported = exports::ExportedVolume::create({.name = named.name,
                                                         .volume = named.volume,
                                                         .state_folder = state_folder_,
                                                         .register_memory = register_memory_,
                                                         .workers = workers_,
                                                         .limits = named.limits});
  if (!exported) return fail(exported.error(), "cannot serve volume {}", named.name);
  volumes_[named.name] = *exported;
  control_.call([&](ControlPlane& control) { control.volumes.add(*exported, os::now()); });
  watch_cluster(**exported, control_.event_poster());
  return {};
}

Result<> ServedVolumes::remove(const std::string& name, Duration timeout) {
  auto done = std::make_shared<std::promise<Result<>>>();
  std::future<Result<>> outcome = done->get_future();
  std::uint64_t id = 0;
  {
    const std::lock_guard lock(changing_);
    const auto found = volumes_.find(name);
    if (found == volumes_.end())
      return fail(Errc::kNotFound, "there is no volume '{}'", printable(name));
    if (found->second) {
      id = found->second->id;
    } else {
      done->set_value({});
    }
    volumes_.erase(found);
    control_.call([&](ControlPlane& control) {
      control.volumes.remove(name, exports::release_in_background(done));
    });
  }
  if (outcome.wait_until(after(os::now(), timeout)) == std::future_status::ready)
    return outcome.get();
  bool is_copied = false;
  control_.call([&](ControlPlane& control) { is_copied = control.volumes.is_held(id); });
  if (is_copied) {
    return fail(Errc::kTimedOut,
                "volume {} is removed, but it is being copied for a snapshot or a clone; it is "
                "closed when that has ended",
                name);
  }
  return fail(
      Errc::kTimedOut,
      "volume {} is removed, but its I/O has not ended within {:g} s; it stays open until then",
      name, in_seconds(timeout));
}

void ServedVolumes::set_limits(const std::string& name, block::Limits limits) {
  const std::lock_guard lock(changing_);
  const auto found = volumes_.find(name);
  if (found != volumes_.end() && found->second) found->second->limiter.set(limits);
}

Result<> ServedVolumes::flush_all(TimePoint deadline) {
  const std::lock_guard lock(changing_);
  for (const auto& [name, exported] : volumes_) {
    if (exported) shutdown_flush_.add(exported);
  }
  control_.call([this](ControlPlane& control) {
    for (auto& exported : control.volumes.on_demand().open_volumes()) {
      shutdown_flush_.add(std::move(exported));
    }
  });
  return shutdown_flush_.run(deadline);
}

void watch_cluster(const exports::ExportedVolume& exported, const PostEvent& post) {
  volume::ClusterLock* const cluster = exported.volume->cluster_lock();
  if (cluster == nullptr) return;
  const auto grown = [post, id = exported.id] {
    post([id](ControlPlane& control) { control.volumes.on_grown(id); });
  };
  const auto lost = [post, id = exported.id](std::string cause) {
    post([id, why = std::move(cause)](ControlPlane& control) { control.volumes.on_lost(id, why); });
  };
  cluster->watch({grown, lost});
  grown();  // It may have grown before it was watched.
}

}  // namespace farblock::target
